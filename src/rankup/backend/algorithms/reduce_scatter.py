"""Reduce-scatter. The parts may differ in size, and are left as they were, unless `out` is our own."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.team import MOST_DIRECT, Team, blocks, cut
from rankup.backend.transport.exchange import Combine

_SCRATCH = 8 * 1024 * 1024


def reduce_scatter(team: Team, parts: Sequence[memoryview], out: memoryview, combine: Combine) -> str:
    if team.size == 1:
        out[:] = parts[0]
        return "alone"
    sizes = [len(part) for part in parts]
    if sum(sizes) <= opening.SMALL:
        out[:] = cut(opening.carry(team, b"".join(parts), combine), sizes)[team.rank]
        return opening.name(team)
    if (len(team.hosts) == 1 and team.size <= MOST_DIRECT) or team.size == 2:
        opening.agree_and_run(
            team, patterns.direct_reduce_scatter(team, range(team.size), parts, out, combine)
        )
        return "direct"
    for block in blocks(max(sizes), _SCRATCH // team.size):
        pieces = [parts[member][block] for member in team.order]
        sums = cut(team.scratch(_SCRATCH), map(len, pieces))
        sums[team.order.index(team.rank)] = out[block]
        opening.agree_and_run(team, patterns.ring_reduce_scatter(team, team.order, pieces, sums, combine))
    return "ring"
