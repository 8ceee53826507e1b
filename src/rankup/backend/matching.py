"""Without the core: matches a group's sends and receives, as core/matching.c does."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from rankup.backend.frames import ANY_SOURCE, CHUNK, MISMATCHED, MOST_INLINE, Event, FrameKind, Header

_NOTHING = memoryview(b"")

Then = Callable[[], None] | None


class _Queues(Protocol):
    """What a group needs of its engine."""

    events: list[Event]
    callbacks: list[Callable[[], None]]

    def soon(self, call: Callable[[], None]) -> None: ...

    def queue(self, connection: int, header: Header, payload: bytes = b"", then: Then = None) -> None: ...


class PythonRequest:
    """As the core's. Only the engine's thread changes it, but for its `error`."""

    def __init__(
        self, group: Matcher, sending: bool, peer: int, tag: int, dtype: int, data: memoryview
    ) -> None:
        self.sending, self.peer, self.tag, self.dtype, self.size = sending, peer, tag, dtype, len(data)
        self.number = next(group.numbers)
        self.has_ended = self.is_done = False
        self.error: BaseException | None = None
        self.data, self.done = data, 0
        self._group = group
        self._watchers: list[Callable[[], None]] = []
        self._running = threading.Lock()
        self._running.acquire()

    def attend(self) -> bool:
        return self.is_done

    def sleep(self, seconds: float) -> bool:
        if not self.has_ended and self._running.acquire(timeout=seconds):
            self._running.release()
        return self.has_ended

    def cancel(self, error: BaseException) -> None:
        self.error = self.error or error
        self._group.engine.soon(lambda: self.end(is_done=False))

    def watch(self, callback: Callable[[], None]) -> bool:
        if self.has_ended:
            return False
        engine = self._group.engine
        engine.soon(lambda: (engine.callbacks if self.has_ended else self._watchers).append(callback))
        return True

    def end(self, is_done: bool) -> None:
        if not self.has_ended:
            self._group.forget(self)
            self._group.engine.callbacks += self._watchers
            self.data, self._watchers = _NOTHING, []
            self.is_done = is_done
            self.has_ended = True
            self._running.release()


class Matcher:
    def __init__(self, engine: _Queues, slot: int, rank: int, peers: Sequence[tuple[int, int]]) -> None:
        self.engine, self.slot, self.rank, self.peers = engine, slot, rank, peers
        self.numbers = itertools.count(1)
        self.open: dict[int, PythonRequest] = {}
        self.closed = False
        self._unmatched: list[PythonRequest] = []
        self._offers: list[tuple[Header, memoryview]] = []
        # By the sender, and its number for the message.
        self._accepted: dict[tuple[int, int], PythonRequest] = {}

    def post(self, request: PythonRequest) -> None:
        if self.closed or request.error:
            request.end(is_done=False)
        elif not request.sending:
            offer = next((each for each in self._offers if _matches(request, each[0])), None)
            if offer:
                self._offers.remove(offer)
                self._take(request, *offer)
            else:
                self._unmatched.append(request)
        elif request.peer == self.rank:
            self._on_offer(self._header(request, FrameKind.OFFER, request.number), _NOTHING)
        else:
            self._send(request, FrameKind.OFFER, request.data if request.size <= MOST_INLINE else _NOTHING)

    def close(self) -> None:
        self.closed = True
        for request in list(self.open.values()):
            request.end(is_done=False)
        self._offers.clear()

    def forget(self, request: PythonRequest) -> None:
        del self.open[request.number]
        if request in self._unmatched:
            self._unmatched.remove(request)
        self._accepted = {key: other for key, other in self._accepted.items() if other is not request}

    def receive(self, header: Header, payload: memoryview) -> None:
        """What comes for a request that was cancelled is dropped."""
        if header.kind == FrameKind.OFFER:
            if header.size != (header.total if header.total <= MOST_INLINE else 0):
                raise ValueError("an offer has the wrong length")
            self._on_offer(header, payload)
        elif header.kind == FrameKind.DATA:
            if request := self._accepted.get((header.source, header.number)):
                self._fill(request, header, payload)
        elif (request := self.open.get(header.number)) and request.sending and request.peer == header.source:
            if header.kind == FrameKind.RECEIPT:
                request.end(is_done=True)
            elif not request.done:
                self._send_chunk(request)

    def _header(self, request: PythonRequest, kind: FrameKind, number: int, size: int = 0) -> Header:
        _, slot = self.peers[request.peer]
        return Header(slot, self.rank, kind, request.dtype, number, request.tag, size, request.size)

    def _send(self, request: PythonRequest, kind: FrameKind, data: memoryview) -> None:
        copy, (connection, _) = bytes(data), self.peers[request.peer]
        # Once it is cancelled, its owner may change the memory.
        if not request.error:
            then = (lambda: self._send_chunk(request)) if kind == FrameKind.DATA else None
            self.engine.queue(connection, self._header(request, kind, request.number, len(copy)), copy, then)

    def _send_chunk(self, request: PythonRequest) -> None:
        if chunk := request.data[request.done : request.done + CHUNK]:
            request.done += len(chunk)
            self._send(request, FrameKind.DATA, chunk)

    def _answer(self, request: PythonRequest, kind: FrameKind, offer: Header) -> None:
        self.engine.queue(self.peers[request.peer][0], self._header(request, kind, offer.number))

    def _on_offer(self, offer: Header, payload: memoryview) -> None:
        if request := next((each for each in self._unmatched if _matches(each, offer)), None):
            self._unmatched.remove(request)
            self._take(request, offer, payload)
        else:
            self._offers.append((offer, payload))

    def _take(self, request: PythonRequest, offer: Header, payload: memoryview) -> None:
        request.peer = offer.source
        if (offer.dtype, offer.total) != (request.dtype, request.size):
            both = MISMATCHED.pack(offer.dtype, offer.total, request.dtype, request.size)
            connection, _ = self.peers[offer.source]
            self.engine.events.append(
                (connection, self.slot, offer.source, FrameKind.MISMATCH, offer.tag, both)
            )
        elif offer.source == self.rank:
            if (send := self.open.get(offer.number)) and not (send.error or request.error):
                request.data[:] = send.data
                send.end(is_done=True)
                request.end(is_done=True)
        elif offer.size == offer.total:
            self._fill(request, offer, payload)
        else:
            self._accepted[offer.source, offer.number] = request
            self._answer(request, FrameKind.ACCEPT, offer)

    def _fill(self, request: PythonRequest, header: Header, payload: memoryview) -> None:
        if request.error:
            return
        request.data[request.done : request.done + header.size] = payload  # ValueError, if it is too long.
        request.done += header.size
        if request.done == request.size:
            self._answer(request, FrameKind.RECEIPT, header)
            request.end(is_done=True)


def _matches(request: PythonRequest, offer: Header) -> bool:
    return request.tag == offer.tag and request.peer in (ANY_SOURCE, offer.source)
