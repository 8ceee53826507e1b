"""Reduce-scatter. The parts may differ in size, and are left as they were, unless `out` is our own."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.context import MOST_DIRECT, SCRATCH, GroupContext, blocks, cut
from rankup.backend.transport.exchange import Combine


def reduce_scatter(
    context: GroupContext, parts: Sequence[memoryview], out: memoryview, combine: Combine
) -> str:
    if context.size == 1:
        context.copy(out, parts[0])
        return "alone"
    sizes = [len(part) for part in parts]
    if opening.carries(context, sum(sizes)):
        payload = opening.room(context, sum(sizes))
        for place, part in zip(cut(payload, sizes), parts, strict=True):
            context.copy(place, part)
        context.copy(out, cut(opening.carry(context, payload, combine), sizes)[context.rank])
        return opening.name(context)
    if (len(context.hosts) == 1 and context.size <= MOST_DIRECT) or context.size == 2:
        opening.agree_and_run(
            context, patterns.direct_reduce_scatter(context, range(context.size), parts, out, combine)
        )
        return "direct"
    for block in blocks(max(sizes), SCRATCH // context.size):
        pieces = [parts[member][block] for member in context.order]
        sums = cut(context.scratch("sums", SCRATCH), map(len, pieces))
        sums[context.order.index(context.rank)] = out[block]
        opening.agree_and_run(
            context, patterns.ring_reduce_scatter(context, context.order, pieces, sums, combine)
        )
    return "ring"
