"""A DataLoader worker shows its stack to the agent, which calls only when the rank waits for one."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import socket

from . import channel, protocol, stacks


def address(agent: str, pid: int) -> str:
    return f"\0{agent}.{pid}"


def listen() -> None:
    with contextlib.suppress(Exception), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address(os.environ[protocol.SOCKET_VARIABLE], os.getpid()))
        listener.listen(1)
        _thread.start_new_thread(_answer, (channel.KeptSocket(listener), _thread.get_ident()))


def _answer(listener: channel.KeptSocket, thread: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    with contextlib.suppress(Exception):
        while True:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(OSError):
                if channel.peer(connection)[1] == os.geteuid():
                    channel.send(
                        connection, protocol.WorkerStack(kind="worker stack", frames=stacks.frames(thread))
                    )
