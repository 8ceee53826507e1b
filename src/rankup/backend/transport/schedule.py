"""Puts transfers into the form in which the core runs them, without the GIL."""

from __future__ import annotations

from collections.abc import Iterable

from rankup.backend.native import core
from rankup.backend.transport.exchange import Combine, Disagreement, Reduce, StampedReceive, Transfer
from rankup.backend.transport.link import LinkClosed


class NotForCore(Exception):
    """The core has no channel for a lane, and no kernel for a rare dtype."""


def steps_of(transfers: Iterable[Transfer]) -> list[core.Step]:
    steps: list[core.Step] = []
    indices: dict[Transfer | None, int] = {}
    for transfer in transfers:
        if not transfer.size:
            continue
        if (channel := transfer.link.channel) is None:
            raise NotForCore
        data, after = transfer.data, indices.get(transfer.after, -1)
        indices[transfer] = len(steps)
        if transfer.writing:
            steps.append((core.STEP_SEND, channel, data, None, None, None, after, False))
        elif isinstance(transfer, StampedReceive):
            steps.append((core.STEP_CHECK, channel, data, transfer.stamp, None, None, -1, False))
        elif not isinstance(transfer, Reduce):
            steps.append((core.STEP_RECEIVE, channel, data, None, None, None, -1, False))
        elif kernel := transfer.combine.kernel:
            steps.append(
                (core.STEP_REDUCE, channel, data, transfer.own, None, kernel, after, transfer.own_first)
            )
        else:
            raise NotForCore
    return steps


def copy_step(target: memoryview, source: memoryview) -> core.Step:
    return core.STEP_COPY, None, target, source, None, None, -1, False


def combine_step(combine: Combine, left: memoryview, right: memoryview, out: memoryview) -> core.Step:
    if combine.kernel is None:
        raise NotForCore
    return core.STEP_COMBINE, None, out, left, right, combine.kernel, -1, False


def raise_for(state: int, peer: int) -> None:
    if state == core.RUN_MISMATCH:
        raise Disagreement
    if state != core.RUN_DONE:
        raise LinkClosed(peer)
