"""A link through shared memory in the core's format, with no system call while both sides are awake."""

from __future__ import annotations

import mmap
import socket

from rankup.backend.native import core
from rankup.backend.transport.link import LinkClosed, StreamLink


class RingLink(StreamLink):
    channel: core.CoreChannel

    def __init__(
        self, peer: int, doorbell: socket.socket, memory: mmap.mmap, first: bool, description: str
    ) -> None:
        """The memory must have carried nothing. The two ends must differ in `first`."""
        self.channel = core.ring_channel(peer, doorbell.fileno(), memoryview(memory), first)
        super().__init__(peer, doorbell.fileno(), self.channel.piece, description)
        self.connection = doorbell

    def write(self, data: memoryview) -> int:
        if (count := self.channel.write(data)) < 0:
            raise LinkClosed(self.peer)
        return count

    def read(self, into: memoryview) -> int:
        if (count := self.channel.read(into)) < 0:
            raise LinkClosed(self.peer)
        return count

    def events(self, writing: bool) -> int:
        return self.channel.events(writing)

    def close(self) -> None:
        self.channel.close()
        self.connection.close()
