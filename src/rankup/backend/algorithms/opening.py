"""The first round of every collective: a barrier that compares the calls, and reduces a small payload.

Each message is the call's stamp and then the payload. In a small group everyone sends to everyone, and
reduces in the order of ranks. In a larger one, payloads are reduced up a tree, inside each host first, and
the result comes back down. Either way no rank gets past the opening unless all made the same call.
"""

from __future__ import annotations

import numpy as np

from rankup.backend.algorithms.context import GroupContext
from rankup.backend.calls import STAMP_BYTES
from rankup.backend.transport.exchange import Combine, Receive, Send, Transfer
from rankup.backend.transport.link import PeerLink

SMALL = 32 * 1024
"""The most bytes that are worth carrying in the opening."""

_MOST_DIRECT = 3
_NOTHING = memoryview(b"")


class Disagreement(Exception):
    """Another rank made a different call."""


class _Checked(Receive):
    """Compares the stamp as soon as it is there: if it differs, the rest may never come."""

    __slots__ = ("_stamp",)

    def __init__(self, link: PeerLink, size: int, stamp: bytes) -> None:
        super().__init__(link, memoryview(bytearray(size)))
        self._stamp = stamp

    def advance(self) -> int:
        count = self.link.read(self.data[self.done :])
        if self.done < STAMP_BYTES <= self.done + count and self.data[:STAMP_BYTES] != self._stamp:
            raise Disagreement
        return count


def merge(left: memoryview, right: memoryview, out: memoryview) -> None:
    """Reducing with this gathers: each rank fills its own bytes of the payload, and leaves the rest zero."""
    np.bitwise_or(np.frombuffer(left, np.uint8), np.frombuffer(right, np.uint8), np.frombuffer(out, np.uint8))


def name(context: GroupContext) -> str:
    return "direct" if context.size <= _MOST_DIRECT else "tree"


def agree(context: GroupContext) -> None:
    """Open a collective that carries its data afterwards."""
    if not context.agreed:
        carry(context, _NOTHING, merge)


def agree_and_run(context: GroupContext, transfers: list[Transfer]) -> None:
    """`agree`, then run `transfers`.

    Two ranks need not wait in between: their one link delivers the stamp before any data.
    """
    if context.size == 2 and not context.agreed:
        (link,) = context.links.values()
        stamp, first = memoryview(context.stamp), transfers[0] if transfers else None
        if first and first.writing and first.size and not first.after:
            stamp = stamp[link.write_first(stamp) :]
        transfers = [Send(link, stamp), _Checked(link, STAMP_BYTES, context.stamp), *transfers]
        context.agreed = True
    agree(context)
    context.run(transfers)


def carry(context: GroupContext, payload: memoryview | bytes | bytearray, combine: Combine) -> memoryview:
    """Return the reduction of every rank's `payload`."""
    message = memoryview(bytearray(context.stamp) + payload)
    result = (
        _direct(context, message, combine)
        if context.size <= _MOST_DIRECT
        else _tree(context, message, combine)
    )
    context.agreed = True
    return result


def _direct(context: GroupContext, message: memoryview, combine: Combine) -> memoryview:
    links = context.links.values()
    # A message nearly always goes at once, and the peers then work on it while this rank gets ready.
    unsent = [Send(link, message[sent:]) for link in links if (sent := link.write(message)) < len(message)]
    receives = [_Checked(link, len(message), context.stamp) for link in links]
    context.run(unsent + receives)
    if len(message) == STAMP_BYTES:
        return _NOTHING
    payloads = [receive.data[STAMP_BYTES:] for receive in receives]
    payloads.insert(context.rank, message[STAMP_BYTES:])
    result = payloads[0]
    for payload in payloads[1:]:
        combine(result, payload, result)
    return result


def _tree(context: GroupContext, message: memoryview, combine: Combine) -> memoryview:
    children = [context.links[child] for child in context.children]
    if children:
        receives = [_Checked(link, len(message), context.stamp) for link in children]
        context.run(receives)
        if payload := message[STAMP_BYTES:]:
            for receive in receives:
                combine(payload, receive.data[STAMP_BYTES:], payload)
    if context.parent is not None:
        parent = context.links[context.parent]
        answer = _Checked(parent, len(message), context.stamp)
        context.run([Send(parent, message), answer])
        message = answer.data
    if children:
        context.run([Send(link, message) for link in reversed(children)])
    return message[STAMP_BYTES:]
