"""A link whose bytes the core moves: over a socket, or through shared memory in the core's format, a ring."""

from __future__ import annotations

import socket

from rankup.backend.native import core
from rankup.backend.transport.link import LinkClosed, StreamLink


class ChannelLink(StreamLink):
    channel: core.CoreChannel

    def __init__(
        self, peer: int, connection: socket.socket, channel: core.CoreChannel, description: str, is_ring: bool
    ) -> None:
        super().__init__(peer, connection.fileno(), channel.piece, description)
        self.connection, self.channel, self.is_ring = connection, channel, is_ring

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
