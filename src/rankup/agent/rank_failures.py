"""Turns the failure of a process on this node into an event, with the logs that bear on it."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from dataclasses import replace

from rankup.agent.directory import Log, Logs
from rankup.agent.oom_kills import OomKills
from rankup.agent.output import Output
from rankup.agent.rank_state import RankPhase
from rankup.agent.ranks import MonitoredRank, Standing
from rankup.inprocess import protocol
from rankup.job.failures import Excerpt, ProcessFailure

# How long a failure waits for the output that came before it.
_DRAIN_TIME = 0.5


class FailureReporter:
    """The evidence is read in threads. A rank fails once, unless its exit status becomes known later."""

    def __init__(self, logs: Logs, output: Output, host: str, tell: Callable[[ProcessFailure], None]) -> None:
        self._logs, self._output, self._host, self._tell = logs, output, host, tell
        self._reported: dict[MonitoredRank, str] = {}
        self._under_way: dict[MonitoredRank, asyncio.Lock] = {}
        self.oom_kills = OomKills()

    async def raised(self, rank: MonitoredRank, message: protocol.Raised) -> None:
        async with self._turn(rank):
            self._reported[rank] = "raised"
            self._tell_of(rank, await asyncio.to_thread(self._exception, rank, message))

    async def unwinding(self, rank: MonitoredRank, message: protocol.Handling | protocol.Caught) -> None:
        """Its peers fail long before a slow `finally` ends. The job may yet get over the exception."""
        async with self._turn(rank):
            if rank not in self._reported:
                self._reported[rank] = "unwinding"
                failure = await asyncio.to_thread(self._exception, rank, message)
                self._tell_of(rank, failure, may_go_on=True)

    def forget(self, rank: MonitoredRank) -> None:
        """It has got over its exception."""
        self._reported.pop(rank, None)

    async def ended(self, rank: MonitoredRank) -> None:
        """Returns once its failure has been told, if it is a rank and has failed."""

        def gather(status: int | None, oom_kill: bool) -> ProcessFailure:
            return ProcessFailure(
                "vanished" if status is None else "exited",
                self._host,
                rank.rank,
                status or 1,
                rank.crash_stack(),
                (*self._last_output(self._logs.of_rank(rank.rank, rank.world)), *self._nccl_log(rank)),
                out_of_memory=oom_kill and self.oom_kills.are_the_jobs,
                maybe_out_of_memory=oom_kill and not self.oom_kills.are_the_jobs,
                world=rank.world,
            )

        if rank.phase not in (RankPhase.FAILED, RankPhase.VANISHED) or rank.standing is Standing.UNCONFIRMED:
            return
        async with self._turn(rank):
            # Without a status it may have ended well, by os._exit(0). The launcher may tell yet.
            how = "vanished" if rank.status is None else "exited"
            if self._reported.get(rank) not in ("raised", "exited", how):
                self._reported[rank], status = how, rank.status
                self._tell_of(rank, await asyncio.to_thread(gather, status, self.oom_kills.have_just_risen()))

    async def unwatched_rank_exited(self, rank: int, pid: int, status: int) -> None:
        """It was no Python process, or never said which rank it is."""

        def read() -> tuple[Excerpt, ...]:
            output = (
                self._last_output(self._logs.of_rank(rank, protocol.MAIN_WORLD)) or self._command_output()
            )
            return (*output, *self._logs.nccl.excerpts_of(pid))

        self._tell(ProcessFailure("exited", self._host, rank, status, logs=await asyncio.to_thread(read)))

    async def command_exited(self, rank: int | None, status: int) -> None:
        logs = await asyncio.to_thread(self._command_output)
        self._tell(ProcessFailure("exited", self._host, rank, status, logs=logs, fatal=True))

    def _exception(
        self, rank: MonitoredRank, message: protocol.Raised | protocol.Handling | protocol.Caught
    ) -> ProcessFailure:
        self._output.drain(_DRAIN_TIME)
        log, text = self._logs.of_rank(rank.rank, rank.world), message["traceback"]
        log.write(text.encode(errors="replace"))
        logs = (log.excerpt(text), *self._nccl_log(rank))
        return ProcessFailure(
            "raised",
            self._host,
            rank.rank,
            1,
            text,
            logs,
            counters=tuple(message["counters"]),
            world=rank.world,
        )

    def _turn(self, rank: MonitoredRank) -> asyncio.Lock:
        return self._under_way.setdefault(rank, asyncio.Lock())

    def _tell_of(self, rank: MonitoredRank, failure: ProcessFailure, may_go_on: bool = False) -> None:
        # A rank may expect a trial run to fail.
        if rank.hello["owner"] == "rank" and not (rank.is_an_engines or rank.has_served):
            return
        # SIGTERM may be torchrun's own, as it makes room for a new node.
        fatal = failure.how != "vanished" and failure.status != -signal.SIGTERM and ends_the_command(rank)
        self._tell(replace(failure, fatal=fatal and not may_go_on, restartable=rank.hello["restartable"]))

    def _command_output(self) -> tuple[Excerpt, ...]:
        return self._last_output(self._logs.log("command"))

    def _last_output(self, log: Log) -> tuple[Excerpt, ...]:
        self._output.drain(_DRAIN_TIME)
        excerpt = log.excerpt()
        return (excerpt,) if excerpt.text else ()

    def _nccl_log(self, rank: MonitoredRank) -> tuple[Excerpt, ...]:
        return self._logs.nccl.excerpts_of(rank.pid, rank.heartbeats.healthy_at)


def ends_the_command(rank: MonitoredRank) -> bool:
    """Whether its failure would."""
    return rank.standing is Standing.LAUNCHERS_OWN and not rank.hello["restartable"]
