"""Node 0's one port. The first bytes of a connection say whether it is a node, a relay or the store."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import secrets
import socket
from collections.abc import Awaitable, Callable

from rankup import records
from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.trunk import Switch, Trunk

OPENING_TIMEOUT = 10.0
_MOST_SILENT_CALLERS = 512
_SILENT_AFTER = 0.2
_CHUNK = 1 << 20
_SAFE_SEGMENT = 1200


def listen(port: int) -> socket.socket:
    """Listen as torch's store does, on every address of both families. Raises OSError."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


def is_free(port: int) -> bool:
    try:
        listen(port).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    with listen(0) as listener:
        return int(listener.getsockname()[1])


class OnePort:
    def __init__(
        self, on_node: Callable[[Channel], Awaitable[None]], on_store_client: Callable[[str], bool]
    ) -> None:
        """`on_store_client` hears each store client's address, and says whether to let it in."""
        self.relay_key = secrets.token_hex(16)
        self.store_port = 0
        # The addresses whose store clients are turned away.
        self.barred: set[str] = set()
        self._on_node, self._on_store_client = on_node, on_store_client
        self._silent: dict[Channel, None] = {}
        self._switch = Switch()
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self, listener: socket.socket) -> None:
        # Small segments, in both directions, get through a path that silently drops large packets.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SAFE_SEGMENT)
        self._server = await asyncio.start_server(self._accept, sock=listener, backlog=4096, limit=_CHUNK)

    def release(self) -> None:
        """Stop listening. Connections that are open stay so."""
        self._server.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._sort(Channel(reader, writer)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _sort(self, channel: Channel) -> None:
        try:
            opening = await self._read_opening(channel)
            if opening == framing.CONTROL_OPENING:
                await self._on_node(channel)
            elif opening == framing.RELAY_OPENING:
                await self._relay(channel)
            elif opening.startswith(framing.STORE_OPENING) and self._on_store_client(channel.peer):
                await self._forward_to_store(channel, opening)
            else:
                channel.close()
        except BROKEN:
            channel.close()

    async def _read_opening(self, channel: Channel) -> bytes:
        reading = asyncio.ensure_future(channel.reader.readexactly(len(framing.CONTROL_OPENING)))
        try:
            # A burst of real callers is accepted before any of it is read, and must not count as silent.
            await asyncio.wait([reading], timeout=_SILENT_AFTER)
            if not reading.done():
                self._count_as_silent(channel)
            return await asyncio.wait_for(reading, OPENING_TIMEOUT)
        finally:
            reading.cancel()
            self._silent.pop(channel, None)

    def _count_as_silent(self, channel: Channel) -> None:
        # Callers that say nothing must not use up the descriptors that real nodes need.
        if len(self._silent) >= _MOST_SILENT_CALLERS:
            oldest = next(iter(self._silent))
            del self._silent[oldest]
            oldest.close()
        self._silent[channel] = None

    async def _relay(self, channel: Channel) -> None:
        frame = await asyncio.wait_for(channel.read_frame(framing.STRANGER_LIMIT), OPENING_TIMEOUT)
        body = framing.unpack(frame).get("body")
        key = records.decode(str, body)
        if not (key.isascii() and hmac.compare_digest(key, self.relay_key)):
            raise framing.WireError("wrong relay key")
        await self._switch.serve(Trunk(channel.reader, channel.writer))

    async def _forward_to_store(self, client: Channel, opening: bytes) -> None:
        # The store may still be importing torch. The client has its own deadline, and hangs up at it.
        while not (client.reader.at_eof() or client.writer.is_closing() or client.peer in self.barred):
            if self.store_port:
                with contextlib.suppress(ConnectionRefusedError):
                    store = Channel(*await asyncio.open_connection("127.0.0.1", self.store_port))
                    store.writer.write(opening)
                    await _splice(client, store)
                    return
            await asyncio.sleep(0.05)
        client.close()


async def _splice(one: Channel, other: Channel) -> None:
    await asyncio.gather(_copy(one, other), _copy(other, one))
    one.close()
    other.close()


async def _copy(source: Channel, target: Channel) -> None:
    try:
        while data := await source.reader.read(_CHUNK):
            target.writer.write(data)
            await target.writer.drain()
        target.writer.write_eof()
    except OSError:
        source.close()
        target.close()
