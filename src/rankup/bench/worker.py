"""The program of one rank. Its argument is a `RankTask`, and it writes a `SizeResult` for each size."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from rankup import records
from rankup.backend import native
from rankup.backend.autoload import register
from rankup.bench.cases import Case
from rankup.bench.ranks import RankTask, SizeResult


def measure(task: RankTask) -> Iterator[SizeResult]:
    plan = task.plan
    register()
    if task.backend not in dist.Backend.backend_list and ":" not in task.backend:
        yield SizeResult(refusal=f"torch {torch.__version__} knows no backend {task.backend!r}")
        return
    device = torch.device("cpu")
    if plan.device == "cuda":
        if not torch.cuda.is_available():
            yield SizeResult(refusal=f"CUDA tensors need a GPU, and torch {torch.__version__} sees none")
            return
        device = torch.device("cuda", task.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=plan.timeout)
    store = TCPStore(task.host, task.port, task.ranks, task.rank == 0, timeout)
    dist.init_process_group(task.backend, timeout=timeout, world_size=task.ranks, rank=task.rank, store=store)

    def settle() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()

    for count in plan.counts(task.ranks):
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
        path = native.describe() if "rankup" in task.backend else ""
        yield SizeResult(seconds, wrong, torch=str(torch.__version__), backend_path=path)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    # Libraries print to standard output, NCCL above all, so the figures get a descriptor of their own.
    with os.fdopen(os.dup(1), "w") as figures:
        os.dup2(2, 1)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        for line in measure(records.decode(RankTask, json.loads(sys.argv[1]))):
            print(json.dumps(records.encode(line)), file=figures, flush=True)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)
