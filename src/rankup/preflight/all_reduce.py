"""The program of a trial's rank: all-reduces of growing size, timed and with their values checked.

It runs under the job's interpreter, where rankup may not be installed, so it imports nothing of rankup.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from rankup.probe.probe import ProbeRank

# Floats in each all-reduce. Each size is tried only if the one before it was quick.
_CPU_SIZES = (1 << 10, 1 << 17, 1 << 20)
_GPU_SIZES = (1 << 10, 1 << 18, 1 << 22, 1 << 24)
_QUICK = 0.25
_REPEATS = 3


def run(rank: ProbeRank) -> None:
    device = rank.init_process_group()
    if rank.argument["set_up_only"]:
        return
    rank.report(stage="collective")
    world = dist.get_world_size()
    offsets = sum(each % 7 for each in range(world))
    for count in _GPU_SIZES if device.type == "cuda" else _CPU_SIZES:
        # Small whole numbers add up exactly in float32, in any order.
        pattern = (torch.arange(count, dtype=torch.int32, device=device) % 61).float()
        best = float("inf")
        for _ in range(_REPEATS):
            values = pattern + dist.get_rank() % 7
            best = min(best, _time_all_reduce(values))
            if wrong := int((values != pattern * world + offsets).sum()):
                rank.report(result={"wrong": wrong})
                raise RuntimeError(f"{wrong} of {count} values are wrong after an all-reduce")
            rank.report(result={"size": count * 4, "seconds": best})
        slowest = torch.tensor([best], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        if slowest.item() > _QUICK:
            break


def _time_all_reduce(values: torch.Tensor) -> float:
    values[0].item()  # waits for the device
    started = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()
    return time.perf_counter() - started
