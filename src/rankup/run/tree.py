"""The job's processes on this node, below their keeper."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from rankup.run import keeper


class ProcessTree:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        limits: Mapping[int, int],
        streams: Sequence[int],
        on_exit: Callable[[int], None],
    ) -> None:
        """`limits` are the job's soft limits. `on_exit` gets the status, negative for a signal."""
        self._line, theirs = socket.socketpair()
        packed_limits = ",".join(f"{kind}={soft}" for kind, soft in limits.items())
        with theirs:
            theirs.set_inheritable(True)
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, str(theirs.fileno()), packed_limits, *argv],
                env=env,
                stdout=streams[0],
                stderr=streams[1],
                # MPICH, for one, hands each rank an open socket.
                close_fds=False,
                # The terminal's Ctrl-C then reaches the job once, through the supervisor.
                start_new_session=True,
            )
        self._news = self._line.makefile("rb")
        self.pid = int(self._news.readline() or self._keeper.pid)
        self.status: int | None = None
        threading.Thread(target=self._wait, args=(on_exit,), daemon=True).start()

    def processes(self) -> list[int]:
        return keeper.descendants(self._keeper.pid)

    def kill_all(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        self._keeper.wait()

    def _wait(self, on_exit: Callable[[int], None]) -> None:
        # The command dies with the keeper.
        self.status = int(self._news.readline() or -signal.SIGKILL)
        on_exit(self.status)


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def read_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on; none if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except OSError:
        return []


def allow_many_descriptors() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
