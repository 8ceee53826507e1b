"""The agent's end of `inprocess.protocol`: it takes the calls of the job's processes, and checks them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args, get_type_hints

from rankup import records
from rankup.agent.tasks import Tasks
from rankup.inprocess import channel, protocol

# A snapshot can have thousands of operations. A message this long is decoded off the loop.
_LONG = 32 << 10


def _by_kind(*messages: Any) -> dict[str, Any]:
    return {get_args(get_type_hints(each)["kind"])[0]: each for each in messages}


_CALLS, _ANSWERS = _by_kind(*get_args(protocol.Call)), _by_kind(*get_args(protocol.Answer))


@dataclass
class Caller:
    """`fds` came with its call, and are closed after it unless they are taken out of the list."""

    pid: int
    connection: socket.socket
    fds: list[int]

    def reply(self, reply: protocol.Reply, fds: Sequence[int] = ()) -> None:
        """The caller may have left. `fds` are closed after the call."""
        self.fds += fds
        with contextlib.suppress(OSError):
            channel.send(self.connection, reply, fds)

    async def hung_up(self) -> None:
        await _readable(self.connection)

    async def next_answer(self) -> protocol.Answer | None:
        """On the connection that a rank keeps open. None once it has closed."""
        try:
            data, _ = await _read(self.connection)
        except (OSError, EOFError):
            return None
        return cast(protocol.Answer, await _decode(data, _ANSWERS))


class RankServer:
    """Each connection has a task of its own, so no process can hold up another or the agent."""

    def __init__(
        self,
        on_call: Callable[[Caller, protocol.Call], Awaitable[None]],
        on_error: Callable[[Exception], object],
        listener: socket.socket | None = None,
    ) -> None:
        """A caller to which `on_call` does not reply goes on as it would without rankup."""
        self._on_call, self._tasks = on_call, Tasks(on_error)
        listener = listener or _listen()
        self.address: str = listener.getsockname()[1:].decode()
        listener.setblocking(False)
        self._tasks.spawn(self._accept(listener)).add_done_callback(lambda _: listener.close())

    def close(self) -> None:
        self._tasks.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.1)
            else:
                self._tasks.spawn(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        with connection:
            pid, uid = channel.peer(connection)
            if uid != os.geteuid():
                return
            try:
                data, fds = await _read(connection)
            except (OSError, EOFError):
                return
            caller = Caller(pid, connection, fds)
            try:
                await self._on_call(caller, await _decode(data, _CALLS))
            finally:
                if caller.fds:
                    # They may be files on NFS, where closing writes.
                    asyncio.get_running_loop().run_in_executor(None, _close, caller.fds)


def new_address() -> str:
    return f"rankup-{secrets.token_hex(12)}"


def _listen() -> socket.socket:
    """An abstract socket needs no disk, and leaves no file."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{new_address()}")
    listener.listen(1024)
    return listener


async def _read(connection: socket.socket) -> tuple[bytearray, list[int]]:
    so_far = bytearray()
    while True:
        with contextlib.suppress(BlockingIOError):
            return channel.read(connection, so_far)
        await _readable(connection)


async def _readable(connection: socket.socket) -> None:
    loop, readable, fd = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)


async def _decode(data: bytearray, kinds: Mapping[str, Any]) -> Any:
    def decode() -> Any:
        message = json.loads(data)
        return records.decode(kinds[message["kind"]], message)

    return await asyncio.to_thread(decode) if len(data) > _LONG else decode()


def _close(fds: Sequence[int]) -> None:
    for fd in fds:
        with contextlib.suppress(OSError):
            os.close(fd)
