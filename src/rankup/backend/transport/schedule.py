"""Puts transfers into the form in which the core runs them, without the GIL."""

from __future__ import annotations

from collections.abc import Iterable

from rankup.backend.native import core
from rankup.backend.transport.exchange import Combine, Disagreement, Reduce, StampedReceive, Transfer
from rankup.backend.transport.link import LinkClosed


class NotForCore(Exception):
    """The core has no channel for a lane, no kernel for a rare dtype, and no step for what Python does."""


class Lend(Transfer):
    """Only the core does these three, over a ring. It sends, and gets each piece back in the same memory."""

    writing = True


class ReduceLent(Reduce):
    """Also leaves the result where the lender's piece was."""


class TakeBack(Transfer):
    """Receives that."""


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
            kind = core.STEP_LEND if isinstance(transfer, Lend) else core.STEP_SEND
            steps.append((kind, channel, data, None, None, None, after, False))
        elif isinstance(transfer, StampedReceive):
            steps.append((core.STEP_CHECK, channel, data, transfer.stamp, None, None, -1, False))
        elif not isinstance(transfer, Reduce):
            kind = core.STEP_TAKE_BACK if isinstance(transfer, TakeBack) else core.STEP_RECEIVE
            steps.append((kind, channel, data, None, None, None, -1, False))
        elif kernel := transfer.combine.kernel:
            kind = core.STEP_REDUCE_LENT if isinstance(transfer, ReduceLent) else core.STEP_REDUCE
            steps.append((kind, channel, data, transfer.own, None, kernel, after, transfer.own_first))
        else:
            raise NotForCore
    return steps


def copy_step(target: memoryview, source: memoryview) -> core.Step:
    return core.STEP_COPY, None, target, source, None, None, -1, False


def compare_step(data: memoryview, expected: memoryview) -> core.Step:
    return core.STEP_COMPARE, None, data, expected, None, None, -1, False


def combine_step(combine: Combine, left: memoryview, right: memoryview, out: memoryview) -> core.Step:
    if combine.kernel is None:
        raise NotForCore
    return core.STEP_COMBINE, None, out, left, right, combine.kernel, -1, False


def raise_for(state: int, peer: int) -> None:
    if state == core.RUN_MISMATCH:
        raise Disagreement
    if state != core.RUN_DONE:
        raise LinkClosed(peer)
