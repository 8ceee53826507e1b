"""Connects `rankup.live` to a node's job: its status, --on-event, --metrics-file, the termination message."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rankup.agent import notes, outcome, secrets
from rankup.agent.agent import Agent
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.tasks import OnError
from rankup.job.attempts import Phase
from rankup.job.events import Entry
from rankup.job.nodes import NODE_0, Contact
from rankup.job.snapshots import RankSnapshot
from rankup.job.state import JobState
from rankup.live import hook, notifications, overview, server, termination
from rankup.live.status import JobStatus, RankStatus, RunIdentity
from rankup.report import Report

if TYPE_CHECKING:
    from rankup.live.metrics import Ending, MetricsFile

# `status` waits this long for NCCL's RAS.
_RAS_TIME = 1.5
_UNWATCHED = "Monitoring has failed, so a stall would not be shown, nor a failed job restarted."


class Publisher:
    """It only reads, and a fault in it costs a note."""

    def __init__(self, config: RunConfig, checks: Checks, directory: Path | None, on_error: OnError) -> None:
        self._on_error = on_error
        self._config, self._checks, launcher = config, checks, config.launcher
        scripts = (launcher.spec.script, *(word for word in launcher.argv if word.endswith(".py")))
        # No argument is named, since it may be a secret.
        program = os.path.basename(next(filter(None, scripts), launcher.argv[0]))
        self._run = RunIdentity("", program, socket.gethostname(), os.getpid(), str(directory or ""))
        self._began = time.monotonic()
        self._agent: Agent | None = None
        self._server: asyncio.AbstractServer | None = None
        self._exchange: server.StatusExchange | None = None
        self._hook = hook.EventHook(config.on_event, notes.say) if config.on_event else None
        self._metrics: MetricsFile | None = None
        self._next_write: asyncio.TimerHandle | None = None
        self._state_written = ""

    async def start(self) -> None:
        with self._guarded("rankup status"):
            self._server = await server.serve(lambda: self._run, self._status)

    def join(self, agent: Agent) -> None:
        """The nodes have met."""
        self._agent, plane, observers = agent, agent.plane, agent.coordinator.observers
        self._run = replace(self._run, id=plane.run_id, node=plane.here)
        self._exchange = server.StatusExchange(plane, self._own_ranks, self._describe)
        if plane.is_node_0 and self._hook:
            observers.append(notifications.Notifier(self._notify))
        if plane.is_node_0 and self._config.metrics_file:
            observers.append(self._write_metrics_on_change)
            self._write_metrics()

    async def end(self, report: Report, status: int) -> None:
        if self._server:
            self._server.close()
        with self._guarded("telling of the job's end"):
            report = secrets.scrubbed(report)
            termination.write(report)
            if not self._speaks_for_the_job(report):
                return
            last = notifications.of_the_end(report, status, time.monotonic() - self._began)
            self._notify(last)
            if self._config.metrics_file and not self._run.node:
                self._write_metrics("finished" if last.event == "finished" else "failed")
            await asyncio.gather(
                *(asyncio.to_thread(each.close) for each in (self._hook, self._metrics) if each)
            )

    def _speaks_for_the_job(self, report: Report) -> bool:
        """The loss of node 0 is the one failure that it cannot tell of, so the next node does."""
        if not self._agent:
            spec = self._config.launcher.spec
            return not (spec.node_rank or spec.spare)
        state = self._agent.state
        node_0_is_lost = not state.is_node_0 and state.nodes[NODE_0].contact in (
            Contact.SILENT,
            Contact.HUNG_UP,
        )
        stands_in = node_0_is_lost and state.members[1:2] == (state.here,) and report.status == "failed"
        return state.is_node_0 or (stands_in and not self._agent.heard_the_end_from_node_0)

    async def _status(self) -> JobStatus | None:
        if self._agent and self._exchange:
            status = await self._exchange.status()
            return None if self._agent.state.phase is Phase.FINISHED else status
        note = f"The nodes are meeting at {self._config.launcher.spec.endpoint}."
        return JobStatus(self._run, "starting", round(time.monotonic() - self._began, 1), notes=(note,))

    def _own_ranks(self) -> tuple[RankStatus, ...]:
        assert self._agent
        group = self._agent.runner.group
        return tuple(map(overview.locate, group.ranks())) if group else ()

    async def _counted_by_ras(self) -> Sequence[RankSnapshot]:
        """For a job that has no collectives on torch's record."""
        assert self._agent
        state, group = self._agent.state, self._agent.runner.group
        if (
            not (group and state.is_running)
            or state.attempt.has_trained
            or len(worlds := state.attempt.worlds) != 1
        ):
            return ()
        found = await self._agent.ras.counts(
            group.pids(worlds.pop()), max(state.attempt.completed, default=0) + 1, _RAS_TIME
        )
        return found.ranks if found else ()

    async def _describe(self, located: server.Located) -> JobStatus:
        assert self._agent
        counted = await self._counted_by_ras()
        agent, now, checked = self._agent, self._agent.now(), self._checks.result.report
        status = overview.overview(self._run, agent.state, now, located, counted)
        so_far = outcome.join(
            Report("run", "ok", warnings=status.warnings),
            Report("check", checked.status, checked.findings, checked.warnings),
            agent.plane.findings,
            agent.runner.blind_spots,
            self._config.launcher,
            {},
        )
        status = replace(status, repairs=so_far.findings, warnings=so_far.warnings)
        return replace(status, notes=(_UNWATCHED, *status.notes)) if agent.broken else status

    def _notify(self, notification: notifications.Notification) -> None:
        if self._hook:
            self._hook.send(notification.event, hook.encode(secrets.scrubbed(notification), self._run))

    def _write_metrics_on_change(self, _: Entry, state: JobState) -> None:
        if overview.run_state(state) != self._state_written and state.phase is not Phase.FINISHED:
            self._write_metrics()

    def _write_metrics(self, ending: Ending | None = None) -> None:
        from rankup.live import metrics  # Only --metrics-file needs the Prometheus client.

        assert self._config.metrics_file
        state, now = (self._agent.state, self._agent.now()) if self._agent else (None, 0.0)
        if self._next_write:
            self._next_write.cancel()
        if state and state.phase is Phase.FINISHED and not ending:
            return
        self._state_written = overview.run_state(state) if state else ""
        with self._guarded("--metrics-file"):
            self._metrics = self._metrics or metrics.MetricsFile(self._config.metrics_file, notes.say)
            self._metrics.update(metrics.measure(self._run, state, now, ending))
            if state and not ending:
                loop = asyncio.get_running_loop()
                self._next_write = loop.call_later(metrics.interval(state), self._write_metrics)

    @contextlib.contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_error(f"{what} has failed, and the job is not affected", error)
