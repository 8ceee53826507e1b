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

from rankup.backend.transport.link import PeerLink
from rankup.backend.transport.waiting import spin

Combine = Callable[[memoryview, memoryview, memoryview], object]
"""`combine(left, right, out)` stores `left` reduced with `right` in `out`, which may be either of them."""

Watch = Callable[[float, list[int]], None]
"""Called while nothing moves, with the seconds since anything did and the peers awaited. It may raise."""

_WATCH_MILLISECONDS = 100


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


class Receive(Transfer):
    __slots__ = ()

    def __init__(self, link: PeerLink, data: memoryview) -> None:
        super().__init__(link, data)

    def advance(self) -> int:
        return self.link.read(self.data[self.done :])


class Reduce(Transfer):
    """Receives, and stores `own` combined with what came in `data`.

    Pieces begin at fixed offsets, however the bytes arrive, so a result never depends on timing.
    """

    __slots__ = ("_combine", "_landed", "_own", "_own_first")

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
        self._own = own
        self._combine = combine
        self._own_first = own_first
        self._landed = False

    def advance(self) -> int:
        start = self.done
        end = min(start + self.link.piece, self.size)
        # Take the piece off the link even if it cannot be used yet: the peer may be stuck until then.
        piece = self.link.borrow(end - start)
        self._landed = piece is not None
        if piece is None or (self.after is not None and self.after.done < end):
            return 0
        if self._own_first:
            self._combine(self._own[start:end], piece, self.data[start:end])
        else:
            self._combine(piece, self._own[start:end], self.data[start:end])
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
    if not spin(poller):
        since = time.monotonic()
        while not poller.poll(_WATCH_MILLISECONDS):
            watch(time.monotonic() - since, [link.peer for link in wanted])
