"""A job from start to end on one node: the rendezvous, the agent, and the report."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankup.agent import notes, outcome, software
from rankup.agent.agent import Agent
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.directory import RunDirectory
from rankup.agent.main_thread import MainThread
from rankup.agent.publisher import Publisher
from rankup.agent.tasks import InternalErrors
from rankup.agent.tree import allow_many_descriptors
from rankup.cause_id import CauseId
from rankup.control.cluster import ClusterError
from rankup.control.loop import Loop
from rankup.control.plane import ControlPlane
from rankup.control.rendezvous import meet
from rankup.coordinator import recovery, reports
from rankup.coordinator.event_log import EventLog
from rankup.errors import UsageError
from rankup.job.failures import ENDING_SIGNALS, USER_SIGNALS
from rankup.report import Report

# It gets the report, the run directory and whether to print: once, whatever the outcome.
Publish = Callable[[Report, Path | None, bool], None]
# The report comes after the job's last words, unless they take longer than this.
_LAST_WORDS = 1.0
# While a diagnosis runs, the loop waits this long for the interpreter after each system call.
_SWITCH_INTERVAL = 0.0002


def run(config: RunConfig, publish: Publish) -> int:
    """Returns the exit status. Call it on the main thread."""
    loop, main_thread = Loop(), MainThread()
    checks = Checks(config, loop, main_thread)
    node = _NodeRun(config, publish, checks)

    def on_signal(number: int, _: object) -> None:
        loop.call_soon(functools.partial(node.on_signal, number, time.monotonic()))

    for number in (*ENDING_SIGNALS, *USER_SIGNALS, signal.SIGWINCH):
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)
    allow_many_descriptors()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    # A full collection stops the loop, and need not go through all that has been imported.
    gc.freeze()
    try:
        return main_thread.serve(loop.start(node.run()))
    finally:
        checks.close()
        loop.close()
        notes.flush()


class _NodeRun:
    def __init__(self, config: RunConfig, publish: Publish, checks: Checks) -> None:
        self._config, self._publish, self._checks = config, publish, checks
        spec = config.launcher.spec
        # Where a thousand tasks write to one file, the first speaks for them, as long as it can.
        self._speaks = not (config.launcher.shares_output and (spec.node_rank or spec.spare))
        notes.start(self._speaks)
        self._directory = RunDirectory(config.run_dir)
        self._on_error = InternalErrors(self._directory.keep_traceback)
        self._publisher = Publisher(config, checks, self._directory.path, self._on_error)
        self._plane: ControlPlane | None = None
        self._meeting: asyncio.Task[ControlPlane] | None = None
        self._agent: Agent | None = None
        self._early_signal = 0

    def on_signal(self, number: int, at: float) -> None:
        if self._agent:
            self._agent.on_signal(number, at)
        elif number in ENDING_SIGNALS:
            self._early_signal = number
            if self._meeting:
                self._meeting.cancel()

    async def run(self) -> int:
        config, spec = self._config, self._config.launcher.spec
        asyncio.get_running_loop().set_exception_handler(self._on_stray_error)
        if self._directory.problem:
            notes.say(f"no logs are kept: {self._directory.problem}")
        await self._publisher.start()
        runs = functools.partial(software.of, config.launcher) if config.policy.restarts else None
        self._meeting = asyncio.create_task(meet(spec, notes.say, config.fix, runs, config.launcher.argv))
        if self._early_signal:
            self._meeting.cancel()
        try:
            plane = self._plane = await self._meeting
        except ClusterError as error:
            finding, status = error.finding, 1
            self._speaks |= 0 in finding.ranks and spec.node_rank == 1
            # A node that never came, or a node 0 that does not answer, may be the allocation's fault.
            never_came = finding.cause == CauseId.RANK_MISSING and not finding.hosts
            # A pod's name resolves only once the pod has been placed.
            no_node_0 = finding.cause in (CauseId.MASTER_UNREACHABLE, CauseId.HOSTNAME_UNRESOLVED)
            if config.policy.recover and (never_came or no_node_0):
                status = recovery.REQUEUE
        except asyncio.CancelledError:
            finding = reports.stopped_by_signal(socket.gethostname(), self._early_signal)
            is_preempted = reports.is_preemption(config.policy, self._early_signal)
            status = recovery.REQUEUE if is_preempted else 128 + self._early_signal
        else:
            try:
                return await self._take_part(plane)
            finally:
                await plane.close()
        await self._announce(Report("run", "failed", (finding,)), status)
        return status

    def _on_stray_error(self, _: object, context: dict[str, Any]) -> None:
        """From a callback or a task that nothing waits for."""
        if isinstance(error := context.get("exception"), Exception):
            self._on_error("a part of rankup has failed", error)

    async def _take_part(self, plane: ControlPlane) -> int:
        config = self._config
        for finding in plane.findings:
            notes.say(f"repaired: {finding.summary} {finding.remedies[0].summary}")
        self._checks.join(plane)
        agent = self._agent = Agent(config, plane, self._directory, self._checks, self._on_error)
        self._publisher.join(agent)
        if self._early_signal:
            agent.on_signal(self._early_signal, time.monotonic())
        async with contextlib.AsyncExitStack() as services:
            if path := self._directory.path:
                log = EventLog(path, agent.state, notes.say)
                agent.coordinator.observers.append(log)
                services.push_async_callback(asyncio.to_thread, self._directory.writer.wait)
                services.push_async_callback(asyncio.to_thread, log.close)
                services.callback(agent.coordinator.observers.clear)
            finish = await agent.run()
            self._speaks |= plane.here == 1 and not agent.heard_the_end_from_node_0
            ending = asyncio.create_task(agent.runner.finish(finish))
            # mpirun kills every task soon after the first has failed.
            await asyncio.wait(
                [ending], timeout=0 if config.launcher.shares_output and finish.status else _LAST_WORDS
            )
            try:
                await self._announce(finish.report, finish.status, agent.runner.blind_spots)
            finally:
                own_status = await ending
        # With restarts, the nodes must agree on one status, since a scheduler acts on it.
        return own_status if own_status and finish.status != recovery.REQUEUE else finish.status

    async def _announce(self, report: Report, status: int, blind_spots: Collection[str] = ()) -> None:
        def announce() -> None:
            facts = self._directory.facts() | ({"run id": self._plane.run_id} if self._plane else {})
            repairs = self._plane.findings if self._plane else ()
            whole = outcome.join(
                report, self._checks.result.report, repairs, blind_spots, self._config.launcher, facts
            )
            whole = replace(whole, exit_status=status, requeue=status == recovery.REQUEUE)
            notes.flush()
            self._publish(whole, self._directory.path, self._speaks)

        try:
            await asyncio.to_thread(announce)
        except UsageError:
            raise
        except Exception as error:  # the job's exit status must still get out
            self._on_error("the report could not be made", error)
        finally:
            await self._publisher.end(report, status)
