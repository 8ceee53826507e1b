"""All-gather. The parts may differ in size."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.context import MOST_DIRECT, GroupContext, cut


def all_gather(context: GroupContext, own: memoryview, parts: Sequence[memoryview]) -> str:
    sizes = [len(part) for part in parts]
    if opening.carries(context, sum(sizes)):
        payload = opening.room(context, sum(sizes))
        context.copy(payload, opening.ZEROS[: len(payload)])
        context.copy(cut(payload, sizes)[context.rank], own)
        gathered = cut(opening.carry(context, payload, opening.MERGE), sizes)
        for part, result in zip(parts, gathered, strict=True):
            context.copy(part, result)
        return opening.name(context)
    context.copy(parts[context.rank], own)
    if len(context.hosts) == 1 and context.size <= MOST_DIRECT:
        opening.agree_and_run(context, patterns.direct_all_gather(context, range(context.size), parts))
        return "direct"
    opening.agree_and_run(
        context, patterns.ring_all_gather(context, context.order, [parts[member] for member in context.order])
    )
    return "ring"
