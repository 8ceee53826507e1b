"""All-gather. The parts may differ in size."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.context import MOST_DIRECT, GroupContext, cut


def all_gather(context: GroupContext, own: memoryview, parts: Sequence[memoryview]) -> str:
    sizes = [len(part) for part in parts]
    if sum(sizes) <= opening.SMALL:
        payload = memoryview(bytearray(sum(sizes)))
        cut(payload, sizes)[context.rank][:] = own
        for part, gathered in zip(
            parts, cut(opening.carry(context, payload, opening.MERGE), sizes), strict=True
        ):
            part[:] = gathered
        return opening.name(context)
    parts[context.rank][:] = own
    if len(context.hosts) == 1 and context.size <= MOST_DIRECT:
        opening.agree_and_run(context, patterns.direct_all_gather(context, range(context.size), parts))
        return "direct"
    opening.agree_and_run(
        context, patterns.ring_all_gather(context, context.order, [parts[member] for member in context.order])
    )
    return "ring"
