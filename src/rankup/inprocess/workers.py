"""A DataLoader worker shows its stack to the agent, which calls only when the rank waits for one."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import signal
import socket
from typing import Any

from . import line, stacks
from .descriptors import Kept


def address(agent: str, pid: int) -> str:
    return f"\0{agent}.{pid}"


def answer_in_workers(worker: Any) -> None:
    """Each worker makes one of these as it starts. Its loop itself is pickled by name, so it stays."""
    begin = worker.ManagerWatchdog.__init__

    @functools.wraps(begin)
    def begin_and_listen(self: Any) -> None:
        begin(self)
        with contextlib.suppress(Exception), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address(os.environ[line.SOCKET_VARIABLE], os.getpid()))
            listener.listen(1)
            _thread.start_new_thread(_answer, (Kept(listener.detach()), _thread.get_ident()))

    worker.ManagerWatchdog.__init__ = begin_and_listen


def _answer(listener: Kept, thread: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    with contextlib.suppress(Exception):
        while listener.is_ours():
            with line.borrowed(listener.fd) as listening:
                connection, _ = listening.accept()
            with connection, contextlib.suppress(OSError):
                if line.peer(connection)[1] == os.geteuid():
                    line.send(connection, {"frames": stacks.frames(thread)})
