"""The two ways to scatter sums and to gather parts among some `members`, as lists of transfers.

`parts[i]` belongs to `members[i]`. Directly, each rank talks to all the others at once: the fewest steps,
and the best way through shared memory. Round a ring, each talks to its neighbours only, and forwards a
piece as soon as it has it: the same number of bytes, but each network link carries one stream.
"""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms.context import GroupContext
from rankup.backend.transport.exchange import Combine, Receive, Reduce, Send, Transfer


def direct_reduce_scatter(
    context: GroupContext,
    members: Sequence[int],
    parts: Sequence[memoryview],
    out: memoryview,
    combine: Combine,
) -> list[Transfer]:
    own, count = members.index(context.rank), len(members)
    transfers: list[Transfer] = []
    total, previous = parts[own], None
    for step in range(1, count):
        target, source = (own + step) % count, own - step
        previous = Reduce(context.links[members[source]], out, total, combine, after=previous)
        transfers += Send(context.links[members[target]], parts[target]), previous
        total = out
    return transfers


def direct_all_gather(
    context: GroupContext, members: Sequence[int], parts: Sequence[memoryview]
) -> list[Transfer]:
    own, count = members.index(context.rank), len(members)
    transfers: list[Transfer] = []
    for step in range(1, count):
        target, source = (own + step) % count, own - step
        transfers.append(Send(context.links[members[target]], parts[own]))
        transfers.append(Receive(context.links[members[source]], parts[source]))
    return transfers


def ring_reduce_scatter(
    context: GroupContext,
    members: Sequence[int],
    parts: Sequence[memoryview],
    sums: Sequence[memoryview],
    combine: Combine,
) -> list[Transfer]:
    """`sums[i]` takes the partial sum of `parts[i]`, and may be it. The last transfer completes our own."""
    own, count = members.index(context.rank), len(members)
    left, right = context.links[members[own - 1]], context.links[members[(own + 1) % count]]
    transfers: list[Transfer] = []
    outgoing, previous = parts[own - 1], None
    for step in range(2, count + 1):
        index = own - step
        transfers.append(Send(right, outgoing, after=previous))
        outgoing = sums[index]
        previous = Reduce(left, outgoing, parts[index], combine)
        transfers.append(previous)
    return transfers


def ring_all_gather(
    context: GroupContext, members: Sequence[int], parts: Sequence[memoryview], after: Transfer | None = None
) -> list[Transfer]:
    """`after` is the transfer that is still filling our own part."""
    own, count = members.index(context.rank), len(members)
    left, right = context.links[members[own - 1]], context.links[members[(own + 1) % count]]
    transfers: list[Transfer] = []
    for step in range(count - 1):
        transfers.append(Send(right, parts[own - step], after=after))
        after = Receive(left, parts[own - step - 1])
        transfers.append(after)
    return transfers
