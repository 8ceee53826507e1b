"""Without the core: the progress engine, with the interface that `_core.pyi` gives for the core's.

Its thread does all the work. Other threads only add to queues, so they take no lock.
"""

from __future__ import annotations

import contextlib
import functools
import select
import socket
from collections import deque
from collections.abc import Callable

import torch

from rankup.backend.frames import CHUNK, HEADER, MOST_PAYLOAD, Event, FrameKind, Header
from rankup.backend.matching import Matcher, PythonRequest, Then
from rankup.backend.staging import DTYPE_CODES, bytes_of, is_flat
from rankup.backend.transport.link import LinkClosed, PeerLink


class _Connection:
    """What is half-written to a link, and half-read from it."""

    def __init__(self) -> None:
        self.link: PeerLink | None = None  # Frames wait in the outbox until there is one.
        self.outbox: deque[tuple[memoryview, Then]] = deque()
        self.header: Header | None = None  # None while one is being read.
        self.target, self.filled = memoryview(bytearray(HEADER.size)), 0

    def write(self) -> None:
        """Up to a frame of DATA, so that reading gets its turn."""
        while self.link and self.outbox:
            data, then = self.outbox[0]
            try:
                count = self.link.write(data)
            except LinkClosed:
                self.outbox.clear()  # Its last words may still be there to read.
                return
            if count < len(data):
                self.outbox[0] = data[count:], then
                return
            self.outbox.popleft()
            if then:
                then()
                return

    def read(self, link: PeerLink) -> tuple[Header, memoryview] | None:
        """The next frame, if all of it has come."""
        while True:
            if self.filled < len(self.target):
                self.filled += link.read(self.target[self.filled :])
                if self.filled < len(self.target):
                    return None
            header, payload, self.filled = self.header, self.target, 0
            if header:
                self.header, self.target = None, memoryview(bytearray(HEADER.size))
                return header, payload
            self.header = header = Header._make(HEADER.unpack(payload))
            if header.kind < FrameKind.OFFER or header.size > (
                CHUNK if header.kind == FrameKind.DATA else MOST_PAYLOAD
            ):
                raise ValueError("a frame is of no known kind, or too long")
            self.target = memoryview(bytearray(header.size))


class PythonEngine:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.callbacks: list[Callable[[], None]] = []
        self._calls: deque[Callable[[], None]] = deque()
        self._connections: dict[int, _Connection] = {}
        self._groups: dict[int, Matcher] = {}
        self._closed_group = Matcher(self, -1, 0, ())
        self._closed_group.close()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)

    def connect(self, connection: int, link: PeerLink) -> None:
        self._connection(connection).link = link
        self.summon()

    def disconnect(self, connection: int) -> None:
        self._connections.pop(connection, None)

    def open_group(self, slot: int, rank: int, peers: list[tuple[int, int]]) -> None:
        self._groups[slot] = Matcher(self, slot, rank, peers)

    def close_group(self, slot: int) -> None:
        self._groups.pop(slot, self._closed_group).close()

    def post(
        self, slot: int, sending: bool, peer: int, tag: int, tensor: torch.Tensor
    ) -> PythonRequest | None:
        if not is_flat(tensor) or not (tensor.data_ptr() or not tensor.numel()):
            return None
        HEADER.pack(*Header(slot, 0, 0, tag=tag))  # A tag that cannot travel is the caller's error.
        group = self._groups.get(slot, self._closed_group)
        request = PythonRequest(group, sending, peer, tag, DTYPE_CODES[tensor.dtype], bytes_of(tensor))
        group.open[request.number] = request
        self.soon(functools.partial(group.post, request))
        return request

    def open_requests(self, slot: int) -> list[PythonRequest]:
        return list(self._groups.get(slot, self._closed_group).open.values())

    def post_frame(
        self, connection: int, slot: int, source: int, kind: int, number: int, payload: memoryview
    ) -> None:
        self.queue(connection, Header(slot, source, kind, number=number, size=len(payload)), bytes(payload))
        self.summon()

    def queue(self, connection: int, header: Header, payload: bytes = b"", then: Then = None) -> None:
        """`then` is called once the frame is out."""
        self._connection(connection).outbox.append((memoryview(HEADER.pack(*header) + payload), then))

    def has_backlog(self, connection: int) -> bool:
        found = self._connections.get(connection)
        return bool(found and found.link and found.outbox)

    def soon(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self.summon()

    def summon(self) -> None:
        with contextlib.suppress(OSError):  # Already rung, or closed.
            self._wake.send(b"!", socket.MSG_NOSIGNAL)

    def serve(self, patience: int) -> tuple[list[Event], list[Callable[[], None]]]:
        linked = [(number, each, each.link) for number, each in list(self._connections.items()) if each.link]
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        for _, connection, link in linked:
            poller.register(link.descriptor, select.POLLIN | (select.POLLOUT if connection.outbox else 0))
        ready = dict(poller.poll(0 if self.events or self.callbacks else patience))
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        while self._calls:
            self._calls.popleft()()
        for number, connection, link in linked:
            try:
                if link.descriptor in ready and (frame := connection.read(link)):
                    self._receive(number, *frame)
                connection.write()
            except (LinkClosed, ValueError):
                self.disconnect(number)
                self.events.append((number, 0, 0, FrameKind.LOST, 0, b""))
        news, self.events, self.callbacks = (self.events, self.callbacks), [], []
        return news

    def close(self) -> None:
        self._connections.clear()
        self._wake.close()
        self._woken.close()

    disown = close

    def _connection(self, number: int) -> _Connection:
        return self._connections.get(number) or self._connections.setdefault(number, _Connection())

    def _receive(self, connection: int, header: Header, payload: memoryview) -> None:
        if header.kind > FrameKind.RECEIPT:
            self.events.append(
                (connection, header.slot, header.source, header.kind, header.number, bytes(payload))
            )
        elif group := self._groups.get(header.slot):
            if header.source >= len(group.peers) or group.peers[header.source][0] != connection:
                raise ValueError("a frame is not from a member")
            group.receive(header, payload)
