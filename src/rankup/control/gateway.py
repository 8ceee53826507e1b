"""A node's side of the relay. It has its own thread, so that a job's data does not delay heartbeats."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import hmac
import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Coroutine
from typing import Any

from rankup import records
from rankup.control import framing
from rankup.control.channel import BROKEN
from rankup.control.trunk import CREDIT, MOST_DATA, WINDOW, Trunk, TrunkFrame

JOINED = b"\x01"
_PATIENCE = 10.0
_LINGER_SECONDS = 5.0
_RETRY_SECONDS = 0.1
# Cloud firewalls forget idle connections. These probes prevent that, and give up after an hour.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 120}


class _RelayedStream:
    """Bare sockets, since a transport that fails to write drops what a rank sent before it ended."""

    def __init__(self, rank: socket.socket, trunk: Trunk, number: int) -> None:
        self.trunk = trunk
        self._rank, self._number = rank, number
        self._arrived: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._room, self._has_room = WINDOW, asyncio.Event()

    def on_frame(self, kind: int, payload: bytes) -> None:
        if kind == TrunkFrame.CREDIT:
            self._room += CREDIT.unpack(payload)[0]
            self._has_room.set()
        else:
            self._arrived.put_nowait((kind, payload))

    async def run(self) -> None:
        upload = asyncio.create_task(self._upload())
        try:
            await self._download()
        finally:
            upload.cancel()
            await asyncio.wait([upload])  # It must let go of the socket before that is closed.

    async def _upload(self) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(self._rank, MOST_DATA):
                while self._room < len(data):
                    self._has_room.clear()
                    await self._has_room.wait()
                self._room -= len(data)
                self.trunk.send(TrunkFrame.DATA, self._number, data)
        self.trunk.send(TrunkFrame.CLOSE, self._number)

    async def _download(self) -> None:
        loop, taken = asyncio.get_running_loop(), 0
        while (frame := await self._arrived.get())[0] != TrunkFrame.CLOSE:
            kind, data = frame
            with contextlib.suppress(OSError):  # The upload will see the rank's end.
                await loop.sock_sendall(self._rank, JOINED if kind == TrunkFrame.JOINED else data)
            taken += len(data)
            if taken >= MOST_DATA:
                self.trunk.send(TrunkFrame.CREDIT, self._number, CREDIT.pack(taken))
                taken = 0


class Gateway:
    """Listens on the abstract Unix socket `name`, and dials node 0 when a rank first needs it."""

    def __init__(self, key: str, address: tuple[str, int]) -> None:
        self.name = f"rankup-relay-{secrets.token_hex(8)}"
        self._key, self._address = key, address
        self._listener = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._trunk: Trunk | None = None
        self._streams: dict[int, _RelayedStream] = {}
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[None]] = set()
        threading.Thread(
            target=asyncio.run, args=[self._listen()], name="rankup-gateway", daemon=True
        ).start()
        atexit.register(self._linger, os.getpid())

    def _linger(self, pid: int) -> None:
        """The last bytes of ranks that have ended may still be here, and another node may wait for them."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._streams and pid == os.getpid() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _listen(self) -> None:
        self._dialling = asyncio.Lock()
        while True:
            try:
                rank, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # Out of descriptors.
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._spawn(self._serve(rank))

    async def _serve(self, rank: socket.socket) -> None:
        with rank, contextlib.suppress(*BROKEN):
            pair = await asyncio.wait_for(self._read_request(rank), _PATIENCE)
            async with self._dialling:
                trunk = self._trunk or await asyncio.wait_for(self._dial(), _PATIENCE)
            if trunk is not self._trunk:  # It broke at once.
                return
            number = next(self._numbers)
            self._streams[number] = stream = _RelayedStream(rank, trunk, number)
            trunk.send(TrunkFrame.OPEN, number, pair.encode(errors="replace"))
            try:
                await stream.run()
            finally:
                del self._streams[number]

    async def _read_request(self, rank: socket.socket) -> str:
        # It is short, and is sent in one piece.
        request = await asyncio.get_running_loop().sock_recv(rank, framing.STRANGER_LIMIT)
        key, pair = records.decode(
            tuple[str, str], framing.unpack(request[framing.HEADER.size :]).get("body")
        )
        if not (key.isascii() and hmac.compare_digest(key, self._key)):
            raise framing.WireError("wrong relay key")
        return pair

    async def _dial(self) -> Trunk:
        trunk = Trunk(*await asyncio.open_connection(*self._address, limit=WINDOW))
        connection = trunk.writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        trunk.writer.write(framing.RELAY_OPENING + framing.pack({"kind": "relay", "body": self._key}))
        self._trunk = trunk
        self._spawn(self._receive(trunk))
        return trunk

    async def _receive(self, trunk: Trunk) -> None:
        with contextlib.suppress(*BROKEN):
            while True:
                kind, number, payload = await trunk.receive()
                if stream := self._streams.get(number):
                    stream.on_frame(kind, payload)
        self._trunk = None
        trunk.writer.close()
        for stream in self._streams.values():
            stream.on_frame(TrunkFrame.CLOSE, b"")
