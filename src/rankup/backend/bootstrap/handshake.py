"""The test that a connection must pass before it becomes a link.

The dialler names both processes and the channel, signed with the secret of the other's endpoint; that one
stays silent unless this holds, and signs its answer. Both messages have a fixed length, longer than a jumbo
frame, so a path that loses large packets fails here rather than in the job.
"""

from __future__ import annotations

import asyncio
import hmac
import mmap
import os
import socket
import struct

from rankup.backend.transport import shm

_MAGIC = b"rankup\x00\x05"  # The last byte is the version of everything that crosses a link.
_GREETING = struct.Struct("!8s16s16sQ")
_SIGNATURE_BYTES = 32
_PADDING = bytes(10_000)
_YES, _NO = b"y", b"n"


class HandshakeRefused(ConnectionError):
    """The other end is not the rank that was expected."""


async def greet(connection: socket.socket, secret: str, source: str, target: str, channel: int) -> None:
    greeting = _GREETING.pack(_MAGIC, source.encode(), target.encode(), channel)
    await _write(connection, greeting + _sign(secret, b"greet", greeting) + _PADDING)
    await _verify(connection, _sign(secret, b"answer", greeting))


async def answer(connection: socket.socket, secret: str, process: str) -> tuple[str, int]:
    """Return the process that dialled, and the channel that it wants."""
    greeting = await _read(connection, _GREETING.size)
    magic, source, target, channel = _GREETING.unpack(greeting)
    if magic != _MAGIC or target != process.encode():
        raise HandshakeRefused("not a rank of this group")
    await _verify(connection, _sign(secret, b"greet", greeting))
    await _write(connection, _sign(secret, b"answer", greeting) + _PADDING)
    return source.decode(errors="replace"), channel


def confirm(connection: socket.socket) -> None:
    connection.send(_YES, socket.MSG_NOSIGNAL)


async def confirmation(connection: socket.socket) -> None:
    if await _read(connection, 1) != _YES:
        raise HandshakeRefused("not confirmed")


def require_same_user(connection: socket.socket) -> None:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    if user != os.geteuid():
        raise HandshakeRefused("another user's process")


async def offer_memory(connection: socket.socket, slot: int) -> mmap.mmap:
    """Hand the peer new memory, and see the peer write there."""
    descriptor = shm.allocate(slot)
    try:
        memory = shm.attach(descriptor)
        socket.send_fds(connection, [_YES], [descriptor])
    finally:
        os.close(descriptor)
    await confirmation(connection)
    if memory[:1] != _YES:
        raise HandshakeRefused("the memory is not shared")
    return memory


async def offer_no_memory(connection: socket.socket) -> None:
    await _write(connection, _NO)
    await confirmation(connection)


async def accept_memory(connection: socket.socket) -> mmap.mmap | None:
    await _readable(connection)
    word, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    if word == _NO and not descriptors:
        confirm(connection)
        return None
    if not descriptors:
        raise HandshakeRefused("no memory was offered")
    try:
        memory = shm.attach(descriptors[0])
    finally:
        os.close(descriptors[0])
    memory[:1] = _YES
    confirm(connection)
    return memory


def _sign(secret: str, role: bytes, greeting: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + greeting, "sha256")


async def _verify(connection: socket.socket, signature: bytes) -> None:
    if not hmac.compare_digest(await _read(connection, _SIGNATURE_BYTES), signature):
        raise HandshakeRefused("not a rank of this group")
    await _read(connection, len(_PADDING))


async def _write(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise HandshakeRefused("closed during the handshake")
        data += more
    return data


async def _readable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection)
