"""The program of one rank, for `rankup.probe`. It reports a `SizeResult` for each size of a `Plan`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from rankup import records
from rankup.backend import native
from rankup.backend.autoload import register
from rankup.bench.cases import Case
from rankup.bench.plan import Plan
from rankup.bench.ranks import SizeResult

if TYPE_CHECKING:
    from rankup.probe.probe import ProbeRank


def run(rank: ProbeRank) -> None:
    for result in _measure(rank, records.decode(Plan, rank.argument), rank.task["backend"]):
        rank.report(result=records.encode(result))


def _measure(rank: ProbeRank, plan: Plan, backend: str) -> Iterator[SizeResult]:
    register()
    if backend not in dist.Backend.backend_list and ":" not in backend:
        yield SizeResult(refusal=f"torch {torch.__version__} knows no backend {backend!r}")
        return
    if plan.device == "cuda" and not torch.cuda.is_available():
        yield SizeResult(refusal=f"CUDA tensors need a GPU, and torch {torch.__version__} sees none")
        return
    # torch was imported with one thread, before the user's setting was put back.
    if (threads := os.environ["OMP_NUM_THREADS"]).isdecimal() and int(threads) > 1:
        torch.set_num_threads(int(threads))
    device = rank.init_process_group(plan.timeout)
    rank.report(stage="collective")

    def settle() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    for count in plan.counts(dist.get_world_size()):
        case = Case(plan, count, device)
        for _ in range(plan.warmups):
            case.call()
        dist.barrier()
        settle()
        start = time.perf_counter()
        for _ in range(plan.iterations):
            case.call()
        settle()
        seconds = (time.perf_counter() - start) / plan.iterations
        # Checking takes processor time, which a rank that is still being timed may need.
        dist.barrier()
        wrong = 0
        for round_ in range(1, plan.checks + 1):
            case.fill(round_)
            case.call()
            wrong += case.count_wrong(round_)
        del case
        path = native.describe() if "rankup" in backend else ""
        yield SizeResult(seconds, wrong, torch=str(torch.__version__), backend_path=path)
    dist.barrier()
    dist.destroy_process_group()
