"""All-reduce, in place.

Two ranks swap their data, and both add in the same order. More ranks scatter the sums and gather them, so
each element is added up by one rank alone. With several ranks on a host, that has two levels: each shard
is summed inside the host, goes round a ring of its owners across the hosts, and is shared out again.
"""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.team import MOST_DIRECT, Team, blocks, split
from rankup.backend.transport.exchange import Combine, Reduce, Send, Transfer

_PART = 1024 * 1024


def all_reduce(team: Team, data: memoryview, combine: Combine) -> str:
    if team.size == 1:
        return "alone"
    if len(data) <= opening.SMALL:
        data[:] = opening.carry(team, data, combine)
        return opening.name(team)
    if team.size == 2:
        opening.agree_and_run(team, _swap(team, team.peers[0], data, combine))
        return "swap"
    opening.agree(team)
    for block in blocks(len(data), _PART * team.size):
        _two_levels(team, data[block], combine)
    if len(team.hosts) == 1:
        return "direct reduce-scatter and all-gather" if team.size <= MOST_DIRECT else "ring"
    return "ring" if len(team.hosts) == team.size else "two levels"


def _two_levels(team: Team, data: memoryview, combine: Combine) -> None:
    # Every host needs an owner for every shard, so the smallest host sets their number.
    owners = min(map(len, team.hosts))
    index = team.host.index(team.rank)
    shards = split(data, owners) + [data[:0]] * (len(team.host) - owners)
    direct = len(team.host) <= MOST_DIRECT
    if direct:
        team.run(patterns.direct_reduce_scatter(team, team.host, shards, shards[index], combine))
    else:
        team.run(patterns.ring_reduce_scatter(team, team.host, shards, shards, combine))
    if index < owners and len(team.hosts) > 1:
        _ring(team, [host[index] for host in team.hosts], shards[index], combine)
    team.run((patterns.direct_all_gather if direct else patterns.ring_all_gather)(team, team.host, shards))


def _ring(team: Team, members: Sequence[int], data: memoryview, combine: Combine) -> None:
    if len(members) == 2:
        team.run(_swap(team, members[members[0] == team.rank], data, combine))
        return
    parts = split(data, len(members))
    scatter = patterns.ring_reduce_scatter(team, members, parts, parts, combine)
    team.run(scatter + patterns.ring_all_gather(team, members, parts, after=scatter[-1]))


def _swap(team: Team, peer: int, data: memoryview, combine: Combine) -> list[Transfer]:
    link = team.links[peer]
    send = Send(link, data)
    return [send, Reduce(link, data, data, combine, after=send, own_first=team.rank < peer)]
