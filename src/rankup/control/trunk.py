"""The frames between a node's relay gateway and node 0, and node 0's side of them."""

from __future__ import annotations

import asyncio
import enum
import struct
from typing import NamedTuple

from rankup.control.framing import WireError

MOST_DATA = 128 * 1024
WINDOW = 4 * MOST_DATA
"""How far a stream's writer may be ahead of its reader. So nobody has to stop reading a trunk, and a rank
that reads nothing holds up no other."""

_HEADER = struct.Struct("!BII")
CREDIT = struct.Struct("!I")


class TrunkFrame(enum.IntEnum):
    OPEN = 1  # With the name of the pair.
    JOINED = 2
    DATA = 3
    CREDIT = 4  # With the number of bytes that a rank has taken.
    CLOSE = 5  # Node 0 sends it to both ends, after all that came before.


class Trunk:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    def send(self, kind: int, stream: int, payload: bytes = b"") -> None:
        if not self.writer.is_closing():
            self.writer.write(_HEADER.pack(kind, stream, len(payload)) + payload)

    async def receive(self) -> tuple[int, int, bytes]:
        kind, stream, size = _HEADER.unpack(await self.reader.readexactly(_HEADER.size))
        if size > MOST_DATA or (kind == TrunkFrame.CREDIT and size != CREDIT.size):
            raise WireError("a relayed frame has an impossible length")
        return kind, stream, await self.reader.readexactly(size)


class _StreamEnd(NamedTuple):
    trunk: Trunk
    stream: int


class Switch:
    def __init__(self) -> None:
        self._unpaired: dict[bytes, _StreamEnd] = {}
        self._peers: dict[_StreamEnd, _StreamEnd] = {}

    async def serve(self, trunk: Trunk) -> None:
        """Until the trunk breaks, which closes all its streams."""
        try:
            while True:
                kind, stream, payload = await trunk.receive()
                end = _StreamEnd(trunk, stream)
                if kind == TrunkFrame.OPEN:
                    self._open(end, payload)
                elif kind == TrunkFrame.CLOSE:
                    self._close(end)
                elif peer := self._peers.get(end):
                    peer.trunk.send(kind, peer.stream, payload)
        finally:
            for end in (*self._peers, *self._unpaired.values()):
                if end.trunk is trunk:
                    self._close(end)

    def _open(self, end: _StreamEnd, name: bytes) -> None:
        if (peer := self._unpaired.pop(name, None)) is None:
            self._unpaired[name] = end
            return
        self._peers |= {end: peer, peer: end}
        for each in (end, peer):
            each.trunk.send(TrunkFrame.JOINED, each.stream)

    def _close(self, end: _StreamEnd) -> None:
        end.trunk.send(TrunkFrame.CLOSE, end.stream)
        if peer := self._peers.pop(end, None):
            self._peers.pop(peer, None)
            peer.trunk.send(TrunkFrame.CLOSE, peer.stream)
        else:
            self._unpaired = {name: each for name, each in self._unpaired.items() if each != end}
