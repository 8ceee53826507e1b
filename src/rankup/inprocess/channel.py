"""The local socket between a process and its agent: the messages of `protocol`, with descriptors."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator, Sequence

from . import protocol

_ANSWER_TIME = 10.0
# Below the kernel's default socket buffer, which a packet must fit.
_PACKET_LIMIT = 64 * 1024
_MESSAGE_LIMIT = 32 << 20
# Begins each packet of a long message but the last.
_MORE, _LAST = b"+", b"."


def peer(connection: socket.socket) -> tuple[int, int]:
    """The process and user at the other end."""
    pid, uid, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def dial() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(_ANSWER_TIME)
        connection.connect("\0" + os.environ.get(protocol.SOCKET_VARIABLE, ""))
        if peer(connection)[1] != os.geteuid():
            raise PermissionError("the agent's socket belongs to another user")
    except OSError:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def borrowed(fd: int) -> Iterator[socket.socket]:
    """A socket object that never closes `fd`, whose number may be the job's by the time it is collected."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
    try:
        connection.settimeout(None)
        yield connection
    finally:
        connection.detach()


def send(
    connection: socket.socket, message: protocol.Message, fds: Sequence[int] = (), flags: int = 0
) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    data, size = json.dumps(message).encode(), _PACKET_LIMIT - 1
    for start in range(0, len(data), size):
        last = start + size >= len(data)
        packet = [_LAST if last else _MORE, data[start : start + size]]
        # A job may have put SIGPIPE back to its default, which would end it.
        connection.sendmsg(packet, rights if last else [], flags | socket.MSG_NOSIGNAL)


def read(connection: socket.socket, so_far: bytearray | None = None) -> tuple[bytearray, list[int]]:
    """One message's JSON. Raises EOFError once the other side has gone.

    After BlockingIOError, pass the same `so_far` again.
    """
    data = bytearray() if so_far is None else so_far
    while len(data) < _MESSAGE_LIMIT:
        packet, rights, _, _ = connection.recvmsg(
            _PACKET_LIMIT, socket.CMSG_SPACE(16), socket.MSG_CMSG_CLOEXEC
        )
        if not packet:
            raise EOFError
        data += packet[1:]
        if not packet.startswith(_MORE):
            return data, [fd for *_, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
    raise ValueError("a message is too long")


def receive_reply(connection: socket.socket) -> tuple[protocol.Reply, list[int]]:
    data, fds = read(connection)
    reply: protocol.Reply = json.loads(data)
    return reply, fds


def receive_question(connection: socket.socket) -> protocol.Question:
    question: protocol.Question = json.loads(read(connection)[0])
    return question


def call(message: protocol.Call, timeout: float = _ANSWER_TIME, fds: Sequence[int] = ()) -> protocol.Reply:
    """The reply is empty if none comes in time."""
    try:
        with dial() as connection:
            send(connection, message, fds)
            connection.settimeout(timeout)
            return receive_reply(connection)[0]
    except (OSError, EOFError, ValueError):
        return {}


def report_blind_spot(key: str, text: str) -> None:
    call(protocol.BlindSpot(kind="blind spot", key=key, text=text))
