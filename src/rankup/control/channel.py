"""One connection between two nodes."""

from __future__ import annotations

import asyncio
from typing import Any

from rankup import records
from rankup.control import framing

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

    def send(self, kind: str, body: Any = None) -> None:
        self.send_frame(frame(kind, body))

    def send_frame(self, data: bytes) -> None:
        """Never waits: a peer that stops reading is dropped once too much has piled up for it."""
        if self.writer.transport.get_write_buffer_size() > _BACKLOG_LIMIT:
            self.writer.transport.abort()
        elif not self.writer.is_closing():
            self.writer.write(data)

    async def receive(self, limit: int = framing.MEMBER_LIMIT) -> tuple[str, Any]:
        size = framing.payload_size(await self.reader.readexactly(framing.HEADER.size), limit)
        message = framing.unpack(await self.reader.readexactly(size))
        return message["kind"], message.get("body")

    def close(self) -> None:
        self.writer.close()


def frame(kind: str, body: Any = None) -> bytes:
    return framing.pack({"kind": kind, "body": records.encode(body)})
