"""Framed messages over each peer's second link, served by one thread whatever the rank is doing."""

from __future__ import annotations

import contextlib
import enum
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rankup.backend.cuda import BackendThread
from rankup.backend.transport.link import Link, LinkClosed

MOST_PAYLOAD = 65 * 1024  # so that a tensor of 64 KiB fits beside its envelope
"""The longest payload that is taken in without a place having been made for it."""

_HEADER = struct.Struct("!BqQ")
_NOTHING = memoryview(b"")
_LINGER_SECONDS = 2.0


class Kind(enum.IntEnum):
    OFFER = 1
    ACCEPT = 2
    DATA = 3
    RECEIPT = 4
    QUERY = 5
    STATUS = 6
    FAULT = 7
    GOODBYE = 8


class Frame(NamedTuple):
    peer: int
    number: int
    payload: memoryview


class _Stream:
    """What is half-written to a link, and half-read from it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.outbox: deque[memoryview] = deque()
        self.header = memoryview(bytearray(_HEADER.size))
        self.kind: int | None = None  # None while a header is being read.
        self.number = 0
        self.target = self.header
        self.filled = 0


class Messenger:
    """Handlers run in the messenger's thread, with no lock held."""

    def __init__(self, links: dict[int, Link]) -> None:
        self.handlers: dict[int, Callable[[Frame], None]] = {}
        self.on_closed: list[Callable[[int], None]] = []
        self.place_for: Callable[[int, int], memoryview | None] = lambda peer, number: None
        self._streams = {peer: _Stream(link) for peer, link in links.items()}
        self.calls: deque[Callable[[], None]] = deque()  # Each stays here until it has returned.
        self._lock = threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._stop_by: float | None = None
        self._thread = BackendThread(target=self._serve, name="rankup-messenger", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def post(self, peer: int, kind: Kind, number: int = 0, payload: bytes | memoryview = _NOTHING) -> None:
        """Queue a frame without blocking. A frame for a peer that is gone is dropped."""
        header = _HEADER.pack(kind, number, len(payload))
        with self._lock:
            if (stream := self._streams.get(peer)) is None:
                return
            if len(payload) <= MOST_PAYLOAD:
                stream.outbox.append(memoryview(header + payload))
            else:
                stream.outbox += memoryview(header), memoryview(payload)
            self._write(stream)
            # Writing may have taken in the notice of incoming data that the thread is polling for.
            unfinished = stream.outbox or not stream.link.events(writing=False)
        if unfinished:
            self._interrupt()

    def call_soon(self, call: Callable[[], None]) -> None:
        """Have the messenger's thread make a call. This takes no lock."""
        self.calls.append(call)
        self._interrupt()

    def post_to_all(self, kind: Kind, number: int = 0, payload: bytes = b"") -> None:
        for peer in list(self._streams):
            self.post(peer, kind, number, payload)

    def stop(self) -> None:
        """Send what is queued, within reason, then close the links."""
        self._stop_by = time.monotonic() + _LINGER_SECONDS
        self._interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * _LINGER_SECONDS)

    def close_sockets(self) -> None:
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.link.close()
        self._wake.close()
        self._woken.close()

    def _interrupt(self) -> None:
        with contextlib.suppress(OSError):  # Already rung, or closed.
            self._wake.send(b"!", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        by_descriptor = {stream.link.connection.fileno(): stream for stream in self._streams.values()}
        busy = set(by_descriptor)
        try:
            while not self._may_stop():
                for descriptor in list(busy):
                    stream = by_descriptor[descriptor]
                    try:
                        if events := self._pump(stream):
                            poller.register(descriptor, events)
                            busy.remove(descriptor)
                    except LinkClosed:
                        with contextlib.suppress(KeyError):
                            poller.unregister(descriptor)
                        busy.remove(descriptor)
                        del by_descriptor[descriptor]
                        self._drop(stream)
                for descriptor, _ in poller.poll(0 if busy else 100 if self._stop_by else None):
                    if descriptor in by_descriptor:
                        busy.add(descriptor)
                    else:
                        self._woken.recv(4096)
                        while self.calls:
                            self.calls[0]()
                            self.calls.popleft()
                        busy.update(by_descriptor)
        finally:
            with self._lock:
                self.close_sockets()

    def _may_stop(self) -> bool:
        if self._stop_by is None:
            return False
        return time.monotonic() > self._stop_by or not any(stream.outbox for stream in self._streams.values())

    def _pump(self, stream: _Stream) -> int:
        """Move some data each way. Return the events to wait for, or 0 if there is more to do now."""
        link = stream.link
        while True:
            with self._lock:
                wrote = self._write(stream)
                count = link.read(stream.target[stream.filled :])
                if not count:
                    reading = link.events(writing=False)
                    writing = link.events(writing=True) if stream.outbox else reading
                    return reading | writing if reading and writing and not wrote else 0
            stream.filled += count
            if stream.filled < len(stream.target):
                return 0
            self._advance(stream)

    def _write(self, stream: _Stream) -> bool:
        if not stream.outbox:
            return False
        data = stream.outbox[0]
        try:
            count = stream.link.write(data)
        except LinkClosed:
            stream.outbox.clear()  # Its last words may still be there to read.
            return False
        if count == len(data):
            stream.outbox.popleft()
        else:
            stream.outbox[0] = data[count:]
        return count > 0

    def _advance(self, stream: _Stream) -> None:
        """Act on a complete header or payload."""
        peer, payload = stream.link.peer, stream.target
        stream.filled = 0
        if stream.kind is None:
            stream.kind, stream.number, size = _HEADER.unpack(stream.header)
            if stream.kind == Kind.DATA:
                place = self.place_for(peer, stream.number)
            else:
                place = memoryview(bytearray(size)) if size <= MOST_PAYLOAD else None
            if place is None or len(place) != size or stream.kind not in self.handlers:
                raise LinkClosed(peer)
            stream.target = payload = place
            if size:
                return
        kind, stream.kind, stream.target = stream.kind, None, stream.header
        try:
            self.handlers[kind](Frame(peer, stream.number, payload))
        except (ValueError, struct.error):
            raise LinkClosed(peer) from None

    def _drop(self, stream: _Stream) -> None:
        with self._lock:
            del self._streams[stream.link.peer]
            stream.link.close()
        for callback in self.on_closed:
            callback(stream.link.peer)
