"""Runs a set of transfers to their end, over all their links at once.

Transfers in one direction of one link run in the order given. A transfer may also trail another, `after`:
it touches no byte offset that the other has not passed. That one rule gives pipelining (forward what has
arrived), safety in place (overwrite only what was sent) and a fixed order of additions.
"""

from __future__ import annotations

import select
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from rankup.backend.calls import STAMP_BYTES
from rankup.backend.native import core
from rankup.backend.transport.link import PeerLink
from rankup.backend.transport.waiting import spin

Watch = Callable[[float, list[int]], None]
"""Called while nothing moves, with the seconds since anything did and the peers awaited. It may raise."""

_WATCH_MILLISECONDS = 100


class Combine(NamedTuple):
    """Each, given `(left, right, out)`, stores `left` reduced with `right` in `out`, which may be either."""

    in_python: Callable[[memoryview, memoryview, memoryview], object]
    kernel: core.Kernel | None = None


class Disagreement(Exception):
    """Another rank made a different call."""


class Transfer:
    __slots__ = ("after", "data", "done", "link", "size")
    writing = False

    def __init__(self, link: PeerLink, data: memoryview, after: Transfer | None = None) -> None:
        self.link = link
        self.data = data
        self.size = len(data)
        self.done = 0
        self.after = after

    def advance(self) -> int:
        """Move up to one piece without blocking, and return the number of bytes."""
        raise NotImplementedError

    def held_back(self) -> bool:
        """Whether it waits for `after` rather than for its link."""
        return self.after is not None and self.after.done < min(self.done + self.link.piece, self.size)


class Send(Transfer):
    __slots__ = ()
    writing = True

    def advance(self) -> int:
        if self.after is not None and self.held_back():
            return 0
        return self.link.write(self.data[self.done : self.done + self.link.piece])


class SendFirst(Send):
    """A short one that another follows at once, so that the peer may learn of both together."""

    __slots__ = ()

    def advance(self) -> int:
        return self.link.write_first(self.data[self.done :])


class Receive(Transfer):
    __slots__ = ()

    def __init__(self, link: PeerLink, data: memoryview) -> None:
        super().__init__(link, data)

    def advance(self) -> int:
        return self.link.read(self.data[self.done :])


class StampedReceive(Receive):
    """A message that begins with a stamp. It is compared at once: if it differs, the rest may never come."""

    __slots__ = ("stamp",)

    def __init__(self, link: PeerLink, data: memoryview, stamp: memoryview) -> None:
        super().__init__(link, data)
        self.stamp = stamp

    def advance(self) -> int:
        count = self.link.read(self.data[self.done :])
        if self.done < STAMP_BYTES <= self.done + count and self.data[:STAMP_BYTES] != self.stamp:
            raise Disagreement
        return count


class Reduce(Transfer):
    """Receives, and stores `own` combined with what came in `data`.

    Pieces begin at fixed offsets, however the bytes arrive, so a result never depends on timing.
    """

    __slots__ = ("_landed", "combine", "own", "own_first")

    def __init__(
        self,
        link: PeerLink,
        data: memoryview,
        own: memoryview,
        combine: Combine,
        after: Transfer | None = None,
        own_first: bool = True,
    ) -> None:
        super().__init__(link, data, after)
        self.own = own
        self.combine = combine
        self.own_first = own_first
        self._landed = False

    def advance(self) -> int:
        start = self.done
        end = min(start + self.link.piece, self.size)
        # Take the piece off the link even if it cannot be used yet: the peer may be stuck until then.
        piece = self.link.borrow(end - start)
        self._landed = piece is not None
        if piece is None or (self.after is not None and self.after.done < end):
            return 0
        if self.own_first:
            self.combine.in_python(self.own[start:end], piece, self.data[start:end])
        else:
            self.combine.in_python(piece, self.own[start:end], self.data[start:end])
        self.link.release()
        return end - start

    def held_back(self) -> bool:
        return self._landed and super().held_back()


def exchange(transfers: Iterable[Transfer], watch: Watch) -> None:
    by_direction: dict[tuple[PeerLink, bool], deque[Transfer]] = {}
    for transfer in transfers:
        if transfer.size:
            by_direction.setdefault((transfer.link, transfer.writing), deque()).append(transfer)
    queues = list(by_direction.values())
    while queues:
        moved = emptied = False
        for queue in queues:
            transfer = queue[0]
            if count := transfer.advance():
                moved = True
                transfer.done += count
                if transfer.done == transfer.size:
                    queue.popleft()
                    emptied = emptied or not queue
        if emptied:
            queues = [queue for queue in queues if queue]
        elif not moved:
            _wait(queues, watch)


def _wait(queues: list[deque[Transfer]], watch: Watch) -> None:
    """Return when a link has something new for the first transfer of its queue."""
    poller = select.poll()
    wanted: dict[PeerLink, int] = {}
    for queue in queues:
        transfer = queue[0]
        if not transfer.held_back():
            link = transfer.link
            if not (events := link.events(transfer.writing)):
                return
            wanted[link] = events = wanted.get(link, 0) | events
            poller.register(link.descriptor, events)
    if not spin(lambda: poller.poll(0)):
        since = time.monotonic()
        while not poller.poll(_WATCH_MILLISECONDS):
            watch(time.monotonic() - since, [link.peer for link in wanted])
