"""The first round of every collective: a barrier that compares the calls, and reduces a small payload.

Each message is the call's stamp and then the payload. In a small group everyone sends to everyone, and
reduces in the order of ranks. In a larger one, payloads are reduced up a tree, inside each host first, and
the result comes back down. Either way no rank gets past the opening unless all made the same call.
"""

from __future__ import annotations

from rankup.backend.algorithms.context import NO_DATA, GroupContext
from rankup.backend.calls import STAMP_BYTES
from rankup.backend.reduction import BITWISE_OR
from rankup.backend.transport.exchange import Combine, Send, SendFirst, StampedReceive, Transfer
from rankup.backend.transport.link import PeerLink

SMALL = 32 * 1024
"""The most bytes that are worth carrying in the opening."""

ZEROS = memoryview(bytes(SMALL))
_MOST_DIRECT = 3

MERGE = BITWISE_OR
"""Reducing with this gathers: each rank fills its own bytes of the payload, and leaves the rest zero."""


def name(context: GroupContext) -> str:
    return "direct" if context.size <= _MOST_DIRECT else "tree"


def carries(context: GroupContext, size: int) -> bool:
    """Whether a payload is to travel in the opening. Two ranks send theirs behind it, with fewer copies."""
    return size <= SMALL and (context.size != 2 or not size)


def agree(context: GroupContext) -> None:
    """Open a collective that carries its data afterwards."""
    if not context.agreed:
        carry(context, NO_DATA, MERGE)


def agree_and_run(context: GroupContext, transfers: list[Transfer]) -> None:
    """`agree`, then run `transfers`.

    Two ranks need not wait in between: their one link delivers the stamp before any data.
    """
    if context.size == 2 and not context.agreed:
        (link,) = context.links.values()
        followed = transfers and transfers[0].writing and transfers[0].size and not transfers[0].after
        stamp = (SendFirst if followed else Send)(link, context.stamp)
        transfers = [stamp, _receive(context, link, STAMP_BYTES), *transfers]
        context.agreed = True
    agree(context)
    context.run(transfers)


def carry(context: GroupContext, payload: memoryview, combine: Combine) -> memoryview:
    """Return the reduction of every rank's `payload`. It is valid until the next opening."""
    message = context.stamp
    if payload:
        message = context.scratch("opening", STAMP_BYTES + SMALL)[: STAMP_BYTES + len(payload)]
        context.copy(message[:STAMP_BYTES], context.stamp)
        context.copy(message[STAMP_BYTES:], payload)
    result = (_direct if context.size <= _MOST_DIRECT else _tree)(context, message, combine)
    context.agreed = True
    return result


def room(context: GroupContext, size: int) -> memoryview:
    """Room to put a payload together, where `carry` need not copy it."""
    return context.scratch("opening", STAMP_BYTES + SMALL)[STAMP_BYTES : STAMP_BYTES + size]


def _receive(context: GroupContext, link: PeerLink, size: int) -> StampedReceive:
    return StampedReceive(link, context.scratch(link.peer, STAMP_BYTES + SMALL)[:size], context.stamp)


def _direct(context: GroupContext, message: memoryview, combine: Combine) -> memoryview:
    links = context.links.values()
    receives = [_receive(context, link, len(message)) for link in links]
    context.run([*(Send(link, message) for link in links), *receives])
    if len(message) == STAMP_BYTES:
        return NO_DATA
    payloads = [receive.data[STAMP_BYTES:] for receive in receives]
    payloads.insert(context.rank, message[STAMP_BYTES:])
    result = payloads[0]
    for payload in payloads[1:]:
        context.combine(combine, result, payload, result)
    return result


def _tree(context: GroupContext, message: memoryview, combine: Combine) -> memoryview:
    children = [context.links[child] for child in context.children]
    if children:
        receives = [_receive(context, link, len(message)) for link in children]
        context.run(receives)
        if payload := message[STAMP_BYTES:]:
            for receive in receives:
                context.combine(combine, payload, receive.data[STAMP_BYTES:], payload)
    if context.parent is not None:
        parent = context.links[context.parent]
        answer = _receive(context, parent, len(message))
        context.run([Send(parent, message), answer])
        message = answer.data
    if children:
        context.run([Send(link, message) for link in reversed(children)])
    return message[STAMP_BYTES:]
