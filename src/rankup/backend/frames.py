"""The frames on a connection that groups share. Each names the slot of the group that it is for."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from rankup.backend.transport.link import LinkClosed, PeerLink

MOST_PAYLOAD = 65 * 1024  # so that a tensor of 64 KiB fits beside its envelope
"""The longest payload that is taken in without a place having been made for it."""

HEADER = struct.Struct("!IIBqQ")


class Header(NamedTuple):
    slot: int
    source: int  # The sender's rank in the group.
    kind: int
    number: int
    size: int


class Receiver(Protocol):
    """A group. One thread at a time calls it. ValueError ends a connection."""

    def place(self, process: str, header: Header) -> memoryview:
        """Where the payload is to go."""

    def receive(self, process: str, header: Header, payload: memoryview) -> None: ...

    def lose(self, process: str, torn_by: str) -> None: ...


class FrameStream:
    """What is half-written to a link, and half-read from it."""

    def __init__(self, process: str) -> None:
        self.process = process
        self.link: PeerLink | None = None  # Frames wait in the outbox until there is one.
        self.outbox: deque[memoryview] = deque()
        self.events = 0  # What the link is being polled for.
        # The exception, such as KeyboardInterrupt, after which nobody knows how many bytes have moved.
        self.torn_by = ""
        self._head = memoryview(bytearray(HEADER.size))
        self._header: Header | None = None  # None while one is being read.
        self.target = self._head
        self.filled = 0
        self._to_skip = 0  # What is left of a frame for a group that has closed.

    def write(self, link: PeerLink) -> bool:
        if not self.outbox or self.torn_by:
            return False
        data = self.outbox[0]
        try:
            count = link.write(data)
        except LinkClosed:
            self.outbox.clear()  # Its last words may still be there to read.
            return False
        if count == len(data):
            self.outbox.popleft()
        else:
            self.outbox[0] = data[count:]
        return count > 0

    def advance(self, receivers: Mapping[int, Receiver]) -> bool:
        """Act on a full `target`, and return whether that was the end of a frame."""
        header, payload = self._header, self.target
        self.filled = 0
        if header is None and payload is self._head:
            header = Header._make(HEADER.unpack(payload))
            if receiver := receivers.get(header.slot):
                payload = receiver.place(self.process, header)
                if header.size:
                    self._header, self.target = header, payload
                    return False
            else:
                self._to_skip = header.size
                header = None
        self._header, self.target = None, self._head
        if self._to_skip:
            self.target = memoryview(bytearray(min(self._to_skip, MOST_PAYLOAD)))
            self._to_skip -= len(self.target)
        elif header and (receiver := receivers.get(header.slot)):
            receiver.receive(self.process, header, payload)
        return True
