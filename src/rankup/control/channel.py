"""One connection between two nodes."""

from __future__ import annotations

import asyncio
from typing import TypeVar

from rankup import records
from rankup.control import framing
from rankup.control.messages import Topic

T = TypeVar("T")
# What a connection raises when the other side leaves, is late, or sends nonsense.
BROKEN = (OSError, EOFError, asyncio.TimeoutError, records.RecordError)
_BACKLOG_LIMIT = 4 * framing.MEMBER_LIMIT


class Channel:
    """Frames over a stream. Only the event loop's thread may use it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.peer, self.own_address = (
            str((writer.get_extra_info(end) or ("",))[0]).removeprefix("::ffff:")
            for end in ("peername", "sockname")
        )

    def send(self, topic: Topic[T], message: T) -> None:
        self.send_frame(topic.pack(message))

    def send_frame(self, data: bytes) -> None:
        """Never waits: a peer that stops reading is dropped once too much has piled up for it."""
        if self.writer.transport.get_write_buffer_size() > _BACKLOG_LIMIT:
            self.writer.transport.abort()
        elif not self.writer.is_closing():
            self.writer.write(data)

    async def read_frame(self, limit: int = framing.MEMBER_LIMIT) -> bytes:
        size = framing.payload_size(await self.reader.readexactly(framing.HEADER.size), limit)
        return await self.reader.readexactly(size)

    async def expect(self, topic: Topic[T], limit: int = framing.MEMBER_LIMIT) -> T:
        message = framing.unpack(await self.read_frame(limit))
        if message["kind"] != topic.name:
            raise framing.WireError(f"a message is no {topic.name}")
        return topic.read(message.get("body"))

    def close(self) -> None:
        self.writer.close()
