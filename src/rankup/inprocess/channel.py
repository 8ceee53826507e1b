"""The local socket between a process and its agent: the messages of `protocol`, with descriptors."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from . import protocol
from .descriptors import Kept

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


class KeptSocket(socket.socket):
    """It stays open inside a job, which may take its number at any time. So each use is checked."""

    def __init__(self, opened: socket.socket) -> None:
        """Takes `opened` over."""
        self.peer, self._kept = peer(opened), Kept(opened.detach())
        super().__init__(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=self._kept.fd)
        self.settimeout(None)

    def is_ours(self) -> bool:
        # The job's threads run during fstat. They do not during getsockopt, so that comes last.
        with contextlib.suppress(OSError):
            return self._kept.is_ours() and peer(self) == self.peer
        return False

    def accept(self) -> tuple[socket.socket, Any]:
        self._check()
        return super().accept()

    def sendmsg(self, *args: Any) -> int:
        self._check()
        return super().sendmsg(*args)

    def recvmsg(self, *args: Any) -> Any:
        self._check()
        return super().recvmsg(*args)

    def close(self) -> None:
        self.detach()
        self._kept.close()

    def __del__(self) -> None:
        self.detach()

    def _check(self) -> None:
        if not self.is_ours():
            raise OSError(errno.EBADF, "the job has closed rankup's socket")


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
