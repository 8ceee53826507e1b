"""All-gather. The parts may differ in size."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.team import MOST_DIRECT, Team, cut


def all_gather(team: Team, own: memoryview, parts: Sequence[memoryview]) -> str:
    sizes = [len(part) for part in parts]
    if sum(sizes) <= opening.SMALL:
        payload = memoryview(bytearray(sum(sizes)))
        cut(payload, sizes)[team.rank][:] = own
        for part, gathered in zip(
            parts, cut(opening.carry(team, payload, opening.merge), sizes), strict=True
        ):
            part[:] = gathered
        return opening.name(team)
    parts[team.rank][:] = own
    if len(team.hosts) == 1 and team.size <= MOST_DIRECT:
        opening.agree_and_run(team, patterns.direct_all_gather(team, range(team.size), parts))
        return "direct"
    opening.agree_and_run(
        team, patterns.ring_all_gather(team, team.order, [parts[member] for member in team.order])
    )
    return "ring"
