"""All-reduce, in place.

Two ranks swap their data and both add in the same order, or each adds up a half. More ranks scatter the sums
and gather them, so each element is added up by one rank alone. With several ranks on a host, that has two
levels: each shard is summed inside the host, goes round a ring of its owners across the hosts, and is shared
out again.
"""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening, patterns
from rankup.backend.algorithms.context import MOST_DIRECT, GroupContext, blocks, split
from rankup.backend.transport.exchange import Combine, Reduce, Send, Transfer
from rankup.backend.transport.schedule import Lend, ReduceLent, TakeBack

_PART = 1024 * 1024
_LEAST_LENT = 2048


def all_reduce(context: GroupContext, data: memoryview, combine: Combine) -> str:
    if context.size == 1:
        return "alone"
    if opening.carries(context, len(data)):
        context.copy(data, opening.carry(context, data, combine))
        return opening.name(context)
    if context.size == 2:
        (peer,) = context.peers
        if context.links[peer].is_ring and combine.kernel and len(data) >= _LEAST_LENT:
            opening.agree_and_run(context, _halves(context, peer, data, combine))
            return "halves, in shared memory"
        opening.agree_and_run(context, _swap(context, peer, data, combine))
        return "swap"
    opening.agree(context)
    for block in blocks(len(data), _PART * context.size):
        _two_levels(context, data[block], combine)
    if len(context.hosts) == 1:
        return "direct reduce-scatter and all-gather" if context.size <= MOST_DIRECT else "ring"
    return "ring" if len(context.hosts) == context.size else "two levels"


def _two_levels(context: GroupContext, data: memoryview, combine: Combine) -> None:
    # Every host needs an owner for every shard, so the smallest host sets their number.
    owners = min(map(len, context.hosts))
    index = context.host.index(context.rank)
    shards = split(data, owners) + [data[:0]] * (len(context.host) - owners)
    direct = len(context.host) <= MOST_DIRECT
    if direct:
        context.run(patterns.direct_reduce_scatter(context, context.host, shards, shards[index], combine))
    else:
        context.run(patterns.ring_reduce_scatter(context, context.host, shards, shards, combine))
    if index < owners and len(context.hosts) > 1:
        _ring(context, [host[index] for host in context.hosts], shards[index], combine)
    context.run(
        (patterns.direct_all_gather if direct else patterns.ring_all_gather)(context, context.host, shards)
    )


def _ring(context: GroupContext, members: Sequence[int], data: memoryview, combine: Combine) -> None:
    if len(members) == 2:
        context.run(_swap(context, members[members[0] == context.rank], data, combine))
        return
    parts = split(data, len(members))
    scatter = patterns.ring_reduce_scatter(context, members, parts, parts, combine)
    context.run(scatter + patterns.ring_all_gather(context, members, parts, after=scatter[-1]))


def _halves(context: GroupContext, peer: int, data: memoryview, combine: Combine) -> list[Transfer]:
    """Each adds up one half, where the other has put it. That spares the caches."""
    link, is_first = context.links[peer], context.rank < peer
    own, theirs = split(data, 2)[:: 1 if is_first else -1]
    return [
        Lend(link, theirs),
        ReduceLent(link, own, own, combine, own_first=is_first),
        TakeBack(link, theirs),
    ]


def _swap(context: GroupContext, peer: int, data: memoryview, combine: Combine) -> list[Transfer]:
    link = context.links[peer]
    send = Send(link, data)
    return [send, Reduce(link, data, data, combine, after=send, own_first=context.rank < peer)]
