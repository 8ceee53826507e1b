"""The job's processes on this node, below their subreaper."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import ClassVar

from rankup.agent import subreaper
from rankup.agent.proc import read_proc
from rankup.host.processes import descendants, read_stat, send_signal

# A scheduler that signals every process of a job gets through all of them in this time.
_BROADCAST_TIME = 0.25
# The agent may notice its own signal later than that: see `MainThread.serve`.
_NOTICED_WITHIN = 1.5


class ProcessTree:
    # The subreapers of all trees, since the next attempt's may be waiting already.
    _subreapers: ClassVar[set[int]] = set()

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        limits: Mapping[int, int],
        streams: Sequence[int],
        inherited: Sequence[int] = (),
    ) -> None:
        """`limits` are the job's soft limits. This blocks; await `started` next."""
        # Such as the `tee` of `exec rankup run ... > >(tee log)`.
        self._not_the_jobs = descendants(os.getpid())
        # If the subreaper is killed, its orphans come here.
        subreaper.become_subreaper()
        self._socket, theirs = socket.socketpair()
        packed_limits = ",".join(f"{kind}={soft}" for kind, soft in limits.items())
        with theirs, open(subreaper.__file__, "rb") as source:
            for fd in (theirs.fileno(), source.fileno(), *inherited):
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
                # The terminal's Ctrl-C then reaches the job once, through the agent.
                start_new_session=True,
            )
        self._subreapers.add(self._subreaper.pid)
        self.pid = self._subreaper.pid
        # The command's, negative for a signal.
        self.status: int | None = None
        self._exited = asyncio.Event()
        self._signalled_at: dict[int, float] = {}
        self._survivors = 0
        # Those that `freeze` has stopped, parents first.
        self._frozen: list[int] = []
        self._freezing = asyncio.Lock()

    async def started(self) -> None:
        """After this, `pid` is the command's."""
        news, self._writer = await asyncio.open_connection(sock=self._socket)
        self.pid = int((await news.readline()).removeprefix(b"pid") or self.pid)
        self._listener = asyncio.create_task(self._listen(news))

    async def wait(self) -> int:
        """For the command's status."""
        await self._exited.wait()
        return self.status or 0

    async def processes(self) -> list[int]:
        return await read_proc(self.list_processes)

    async def children(self) -> list[int]:
        """Of the command."""
        parent = [b"%d" % self.pid]
        return await read_proc(
            lambda: [pid for pid in self.list_processes() if read_stat(pid)[1:2] == parent]
        )

    def list_processes(self) -> list[int]:
        """Parents first. This blocks."""
        if self._subreaper.poll() is None:
            return descendants(self._subreaper.pid)
        if not self._subreaper.returncode:
            return []
        roots = {*self._not_the_jobs, *self._subreapers} - {self._subreaper.pid}
        others = {pid for each in roots for pid in (each, *descendants(each))}
        return [pid for pid in descendants(os.getpid()) if pid not in others]

    async def all_got(self, number: int, at: float) -> bool:
        """Whether the signal that came `at` that time went to every process. It is known after a moment."""
        await asyncio.sleep(at + _BROADCAST_TIME - time.monotonic())
        return self._signalled_at.get(number, float("-inf")) > at - _NOTICED_WITHIN

    async def freeze(self) -> None:
        """SIGSTOP, until no process is new: one may fork meanwhile."""

        def freeze() -> None:
            seen = set(self._frozen)
            while new := [pid for pid in self.list_processes() if pid not in seen]:
                seen.update(new)
                # One that somebody else has stopped is theirs to continue.
                running = [pid for pid in new if read_stat(pid)[:1] != [b"T"]]
                send_signal(running, signal.SIGSTOP)
                self._frozen += running

        async with self._freezing:
            await read_proc(freeze)

    async def thaw(self) -> None:
        async with self._freezing:
            # Children first, so that no parent finds its child stopped.
            send_signal(reversed(self._frozen), signal.SIGCONT)
            self._frozen = []

    async def kill_all(self) -> int:
        """Returns how many processes outlived that, as one does that is stuck in a driver."""
        with contextlib.suppress(OSError):
            self._writer.write_eof()
        await self._listener
        if await asyncio.to_thread(self._subreaper.wait):
            self._survivors = await asyncio.to_thread(subreaper.kill, self.list_processes)
        self._subreapers.discard(self._subreaper.pid)
        self._writer.close()
        return self._survivors

    async def _listen(self, news: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            async for row in news:
                what, number = row.split()
                if what == b"signal":
                    self._signalled_at[int(number)] = time.monotonic()
                elif what == b"survivors":
                    self._survivors = int(number)
                else:
                    self._exit(int(number))
        if self.status is None:
            # The command dies with the subreaper.
            self._exit(-signal.SIGKILL)

    def _exit(self, status: int) -> None:
        self.status = status
        self._exited.set()


def allow_many_descriptors() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
