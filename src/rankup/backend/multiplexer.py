"""One connection to each peer process that this one talks to, with the frames of all their groups.

One thread serves them all, whatever the rank is doing. Each group has a slot in each of its processes, and a
frame names the slot that it is for.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from rankup.backend.cuda import BackendThread
from rankup.backend.transport.link import LinkClosed, PeerLink

MOST_PAYLOAD = 65 * 1024  # so that a tensor of 64 KiB fits beside its envelope
"""The longest payload that is taken in without a place having been made for it."""

HEADER = struct.Struct("!IIBqQ")
_LINGER_SECONDS = 2.0


class Header(NamedTuple):
    slot: int
    source: int  # The sender's rank in the group.
    kind: int
    number: int
    size: int


class Receiver(Protocol):
    """A group. It is called in the multiplexer's thread, with no lock held. ValueError ends a connection."""

    def place(self, process: str, header: Header) -> memoryview:
        """Where the payload is to go."""

    def receive(self, process: str, header: Header, payload: memoryview) -> None: ...

    def lose(self, process: str) -> None: ...


class _Stream:
    """What is half-written to a link, and half-read from it."""

    def __init__(self, process: str) -> None:
        self.process = process
        self.link: PeerLink | None = None  # Frames wait in the outbox until there is one.
        self.outbox: deque[memoryview] = deque()
        self.head = memoryview(bytearray(HEADER.size))
        self.header: Header | None = None  # None while one is being read.
        self.target = self.head
        self.filled = 0
        self.to_skip = 0  # What is left of a frame for a group that has closed.


class Multiplexer:
    def __init__(self, rank: int) -> None:
        # Of two processes, the one with the lower name decides between their connections.
        self.process = f"{rank:06x}{secrets.token_hex(5)}"
        self.secret = secrets.token_hex(32)
        self.calls: deque[Callable[[], None]] = deque()  # Each stays here until it has returned.
        self._receivers: dict[int, Receiver] = {}
        self._slots = itertools.count()
        self._streams: dict[str, _Stream] = {}
        self._linked: dict[int, _Stream] = {}  # By descriptor.
        self._lock = threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._stop_by: float | None = None
        self._thread = BackendThread(target=self._serve, name="rankup-messenger", daemon=True)
        self._thread.start()

    def attach(self, receiver: Receiver) -> int:
        slot = next(self._slots)
        self._receivers[slot] = receiver
        return slot

    def detach(self, slot: int) -> None:
        self._receivers.pop(slot, None)

    def add(self, process: str, link: PeerLink) -> None:
        with self._lock:
            stream = self._streams.setdefault(process, _Stream(process))
            stream.link, self._linked[link.descriptor] = link, stream
        self._interrupt()

    def link_to(self, process: str) -> PeerLink | None:
        stream = self._streams.get(process)
        return stream.link if stream else None

    def has_backlog(self, process: str) -> bool:
        stream = self._streams.get(process)
        return bool(stream and stream.outbox)

    def post(self, process: str, header: bytes, payload: bytes | memoryview) -> None:
        """Queue a frame without blocking."""
        with self._lock:
            if (stream := self._streams.get(process)) is None:
                stream = self._streams[process] = _Stream(process)
            if len(payload) <= MOST_PAYLOAD:
                stream.outbox.append(memoryview(header + payload))
            else:
                stream.outbox += memoryview(header), memoryview(payload)
            if (link := stream.link) is None:
                return
            self._write(stream, link)
            # Writing may have taken in the notice of incoming data that the thread is polling for.
            unfinished = stream.outbox or not link.events(writing=False)
        if unfinished:
            self._interrupt()

    def call_soon(self, call: Callable[[], None]) -> None:
        """Have the multiplexer's thread make a call. This takes no lock."""
        self.calls.append(call)
        self._interrupt()

    def in_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Send what is queued, within reason, then close the links."""
        self._stop_by = time.monotonic() + _LINGER_SECONDS
        self._interrupt()
        if not self.in_own_thread():
            self._thread.join(2 * _LINGER_SECONDS)

    def close_sockets(self) -> None:
        streams, self._streams, self._linked = self._streams, {}, {}
        for stream in streams.values():
            if stream.link:
                stream.link.close()
        self._wake.close()
        self._woken.close()

    def _interrupt(self) -> None:
        with contextlib.suppress(OSError):  # Already rung, or closed.
            self._wake.send(b"!", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        busy: set[int] = set()
        try:
            while not self._may_stop():
                for descriptor in list(busy):
                    stream = self._linked[descriptor]
                    try:
                        if events := self._pump(stream):
                            poller.register(descriptor, events)
                            busy.remove(descriptor)
                    except (LinkClosed, ValueError, struct.error):
                        with contextlib.suppress(KeyError):
                            poller.unregister(descriptor)
                        busy.remove(descriptor)
                        self._drop(descriptor)
                for descriptor, _ in poller.poll(0 if busy else 100 if self._stop_by else None):
                    if descriptor in self._linked:
                        busy.add(descriptor)
                    else:
                        self._woken.recv(4096)
                        while self.calls:
                            self.calls[0]()
                            self.calls.popleft()
                        busy.update(self._linked)
        finally:
            with self._lock:
                self.close_sockets()

    def _may_stop(self) -> bool:
        if self._stop_by is None:
            return False
        unsent = self.calls or any(stream.outbox for stream in list(self._linked.values()))
        return not unsent or time.monotonic() > self._stop_by

    def _pump(self, stream: _Stream) -> int:
        """Move some data each way. Return the events to wait for, or 0 if there is more to do now."""
        link = stream.link
        assert link
        while True:
            with self._lock:
                wrote = self._write(stream, link)
                count = link.read(stream.target[stream.filled :])
                if not count:
                    reading = link.events(writing=False)
                    writing = link.events(writing=True) if stream.outbox else reading
                    return reading | writing if reading and writing and not wrote else 0
            stream.filled += count
            if stream.filled < len(stream.target):
                return 0
            self._advance(stream)

    def _write(self, stream: _Stream, link: PeerLink) -> bool:
        if not stream.outbox:
            return False
        data = stream.outbox[0]
        try:
            count = link.write(data)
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
        header, payload = stream.header, stream.target
        stream.filled = 0
        if header is None and payload is stream.head:
            header = Header._make(HEADER.unpack(payload))
            if receiver := self._receivers.get(header.slot):
                payload = receiver.place(stream.process, header)
                if header.size:
                    stream.header, stream.target = header, payload
                    return
            else:
                stream.to_skip = header.size
                header = None
        stream.header, stream.target = None, stream.head
        if stream.to_skip:
            stream.target = memoryview(bytearray(min(stream.to_skip, MOST_PAYLOAD)))
            stream.to_skip -= len(stream.target)
        elif header and (receiver := self._receivers.get(header.slot)):
            receiver.receive(stream.process, header, payload)

    def _drop(self, descriptor: int) -> None:
        with self._lock:
            stream = self._linked.pop(descriptor)
            del self._streams[stream.process]
            assert stream.link
            stream.link.close()
        for receiver in list(self._receivers.values()):
            receiver.lose(stream.process)
