"""One collective at one size: its buffers, its call, and its right answer.

The data repeats with a prime period, so a misplaced piece shows, and every rank can work out the answer from
one period. The values are small whole numbers, and only a few ranks add to each element, so that a reduction
is exact in every dtype and any order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankup.bench.plan import Plan

_PERIOD = 251
_MOST_CONTRIBUTORS = 4
_UNSET = 127  # No right answer has this value.
_OPS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX", "avg": "AVG"}


class Case:
    def __init__(
        self, plan: Plan, count: int, device: torch.device, group: dist.ProcessGroup | None = None
    ) -> None:
        self._plan, self._count, self._group = plan, count, group
        self._rank, self._ranks = dist.get_rank(group), dist.get_world_size(group)
        name, is_root = plan.collective, self._rank == plan.root
        many_in = name in ("reduce_scatter", "alltoall") or (name == "scatter" and is_root)
        many_out = name in ("all_gather", "alltoall") or (name == "gather" and is_root)
        empty = functools.partial(torch.empty, dtype=getattr(torch, plan.dtype), device=device)
        self.input = empty(self._ranks if many_in else 1, count)
        in_place = name in ("all_reduce", "broadcast", "reduce")
        self.output = self.input if in_place else empty(self._ranks if many_out else 1, count)
        self.call = self._bind()
        self.fill(0)

    def fill(self, round_: int) -> None:
        self.output.fill_(_UNSET)
        for part, row in enumerate(self.input):
            row.copy_(self._tiled(self._values(round_, part)[self._rank]))

    def count_wrong(self, round_: int) -> int:
        """The wrong elements after `fill(round_)` and one call."""
        wrong = 0
        for row, period in zip(self.output, self._answers(round_), strict=False):
            expected = self._tiled(period)
            if self._plan.op == "avg" and row.is_floating_point():
                right = torch.isclose(row, expected, rtol=8 * torch.finfo(row.dtype).eps, atol=0)
            else:
                right = row == expected
            wrong += self._count - int(right.sum())
        return wrong

    def _bind(self) -> Callable[[], object]:
        group, root = self._group, self._plan.root
        op = getattr(dist.ReduceOp, _OPS[self._plan.op])
        source, result = self.input.view(-1), self.output.view(-1)
        at_root = self._rank == root
        sources, results = (list(self.input), list(self.output)) if at_root else (None, None)
        # Torch 2.13 renamed these two.
        all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

        def sendrecv() -> None:
            send = dist.P2POp(dist.isend, source, (self._rank + 1) % self._ranks, group)
            receive = dist.P2POp(dist.irecv, result, (self._rank - 1) % self._ranks, group)
            for work in dist.batch_isend_irecv([send, receive]):
                work.wait()

        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: dist.all_reduce(source, op, group),
            "broadcast": lambda: dist.broadcast(source, root, group),
            "reduce": lambda: dist.reduce(source, root, op, group),
            "all_gather": lambda: all_gather(result, source, group),
            "reduce_scatter": lambda: reduce_scatter(result, source, op, group),
            "alltoall": lambda: dist.all_to_all_single(result, source, group=group),
            "gather": lambda: dist.gather(source, results, root, group),
            "scatter": lambda: dist.scatter(result, sources, root, group),
            "sendrecv": sendrecv,
        }
        return calls[self._plan.collective]

    def _answers(self, round_: int) -> list[torch.Tensor]:
        """One period of each row of the output; none where this rank gets nothing."""
        name, root = self._plan.collective, self._plan.root
        if name in ("reduce", "gather") and self._rank != root:
            return []
        values = self._values(round_, self._rank if name in ("reduce_scatter", "alltoall", "scatter") else 0)
        if name in ("all_gather", "alltoall", "gather"):
            return list(values)
        if name in ("broadcast", "scatter", "sendrecv"):
            return [values[self._rank - 1 if name == "sendrecv" else root]]
        if self._plan.op == "avg":
            return [values.sum(0) / self._ranks]
        return [getattr(values, {"min": "amin", "max": "amax"}.get(self._plan.op, self._plan.op))(0)]

    def _values(self, round_: int, part: int) -> torch.Tensor:
        """One period of a part of every rank's input."""
        generator = torch.Generator().manual_seed(round_ * self._ranks + part)
        op = self._plan.op if "reduce" in self._plan.collective else ""
        values = torch.randint(1, 4 if op == "prod" else 30, (self._ranks, _PERIOD), generator=generator)
        if op in ("sum", "avg", "prod"):
            turn = torch.arange(self._ranks)[:, None] + torch.arange(_PERIOD)
            values[turn % -(-self._ranks // _MOST_CONTRIBUTORS) != 0] = int(op == "prod")
        return values.double()

    def _tiled(self, period: torch.Tensor) -> torch.Tensor:
        return period.to(self.input).repeat(self._count // _PERIOD + 1)[: self._count]
