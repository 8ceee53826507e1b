"""A link through shared memory in the core's format, with no system call while both sides are awake."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankup.backend.native import core
from rankup.backend.transport.link import LinkClosed, StreamLink

if TYPE_CHECKING:
    from rankup.backend.transport.shm import ShmLink


class RingLink(StreamLink):
    channel: core.CoreChannel

    def __init__(self, unused: ShmLink) -> None:
        """Take over the memory and the doorbell of a link that has carried nothing."""
        self.channel = core.ring_channel(
            unused.peer, unused.descriptor, memoryview(unused.memory), unused.first
        )
        super().__init__(unused.peer, unused.descriptor, self.channel.piece, unused.description)
        self.connection = unused.connection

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
