"""The job's processes on this node, below their subreaper."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence

from rankup.agent import subreaper
from rankup.host.processes import descendants

# A scheduler that signals every process of a job gets through all of them in this time.
_BROADCAST_TIME = 0.25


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
        # Such as the `tee` of `exec rankup run ... > >(tee log)`.
        self._not_the_jobs = descendants(os.getpid())
        # If the subreaper is killed, its orphans come here.
        subreaper.become_subreaper()
        self._line, theirs = socket.socketpair()
        packed_limits = ",".join(f"{kind}={soft}" for kind, soft in limits.items())
        with theirs, open(subreaper.__file__, "rb") as source:
            for fd in (theirs.fileno(), source.fileno()):
                os.set_inheritable(fd, True)
            # Not by its path: `pkill -f rankup` would then look like a signal to every process.
            program = f"/proc/self/fd/{source.fileno()}"
            self._subreaper = subprocess.Popen(
                [sys.executable, "-I", "-S", program, str(theirs.fileno()), packed_limits, *argv],
                env=env,
                stdout=streams[0],
                stderr=streams[1],
                # MPICH, for one, hands each rank an open socket.
                close_fds=False,
                # The terminal's Ctrl-C then reaches the job once, through the supervisor.
                start_new_session=True,
            )
        self._news = self._line.makefile("rb")
        self.pid = int(self._news.readline().removeprefix(b"pid") or self._subreaper.pid)
        self.status: int | None = None
        self._signalled_at: dict[int, float] = {}
        threading.Thread(target=self._listen, args=(on_exit,), daemon=True).start()

    def processes(self) -> list[int]:
        if self._subreaper.poll() is None:
            return descendants(self._subreaper.pid)
        others = {pid for each in self._not_the_jobs for pid in (each, *descendants(each))}
        return [pid for pid in descendants(os.getpid()) if pid not in others]

    def all_got(self, number: int, at: float) -> bool:
        """Whether the signal that came `at` that time went to every process. It is known after a moment."""
        time.sleep(max(at + _BROADCAST_TIME - time.monotonic(), 0))
        return self._signalled_at.get(number, float("-inf")) > at - _BROADCAST_TIME

    def kill_all(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        if self._subreaper.wait():
            subreaper.kill(self.processes)

    def _listen(self, on_exit: Callable[[int], None]) -> None:
        for what, number in map(bytes.split, self._news):
            if what == b"signal":
                self._signalled_at[int(number)] = time.monotonic()
            else:
                self.status = int(number)
                on_exit(self.status)
        if self.status is None:
            # The command dies with the subreaper.
            self.status = -signal.SIGKILL
            on_exit(self.status)


def allow_many_descriptors() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
