"""The program of a trial's rank: the collectives that real jobs use, with their values checked.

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
# Floats for each peer in the other operations. NCCL picks its algorithm by size.
_OTHER_SIZES = (1 << 4, 1 << 14)
_QUICK = 0.25
_REPEATS = 3


def run(rank: ProbeRank) -> None:
    device = rank.init_process_group()
    if rank.argument["set_up_only"]:
        return
    rank.report(stage="collective")
    _all_reduce(rank, device)
    # NCCL connects at first use, and each of these needs connections that an all-reduce does not make.
    if rank.task["backend"] == "nccl" and dist.get_world_size() > 1:
        for name, operation in _OTHERS.items():
            rank.report(result={"operation": name})
            for count in _OTHER_SIZES:
                _compare(rank, name, *operation(_pattern(count, device)))


def _all_reduce(rank: ProbeRank, device: torch.device) -> None:
    """Of growing size, and timed."""
    world = dist.get_world_size()
    offsets = sum(each % 7 for each in range(world))
    for count in _GPU_SIZES if device.type == "cuda" else _CPU_SIZES:
        pattern = _pattern(count, device)
        best = float("inf")
        for _ in range(_REPEATS):
            values = pattern + dist.get_rank() % 7
            best = min(best, _time_all_reduce(values))
            _compare(rank, "all-reduce", values, pattern * world + offsets)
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


def _all_gather(pattern: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Like the next two, gives what this rank got and what it should have."""
    expected = (pattern + _each_rank(pattern)).flatten()
    gathered = torch.empty_like(expected)
    dist.all_gather_into_tensor(gathered, pattern + dist.get_rank())
    return gathered, expected


def _reduce_scatter(pattern: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    reduced = torch.empty_like(pattern)
    dist.reduce_scatter_tensor(reduced, (pattern + _each_rank(pattern) % 7).flatten())
    return reduced, (pattern + dist.get_rank() % 7) * dist.get_world_size()


def _send_and_receive(pattern: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Around a ring, as in a pipeline."""
    own, world = dist.get_rank(), dist.get_world_size()
    received = torch.empty_like(pattern)
    send = dist.P2POp(dist.isend, pattern + own, (own + 1) % world)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (own - 1) % world)]):
        work.wait()
    return received, pattern + (own - 1) % world


_OTHERS = {
    "all-gather": _all_gather,
    "reduce-scatter": _reduce_scatter,
    "send and receive": _send_and_receive,
}


def _pattern(count: int, device: torch.device) -> torch.Tensor:
    """Small whole numbers add up exactly in float32, in any order."""
    return (torch.arange(count, dtype=torch.int32, device=device) % 61).float()


def _each_rank(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(dist.get_world_size(), device=like.device).float().unsqueeze(1)


def _compare(rank: ProbeRank, operation: str, values: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong := int((values != expected).sum()):
        rank.report(result={"wrong": wrong})
        raise RuntimeError(f"{wrong} of {values.numel()} values are wrong after the {operation}")
