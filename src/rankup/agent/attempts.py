"""Starts and ends this node's part of each attempt, one order after another."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any

from rankup.agent import checkpoint_files, environment
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.directory import RunDirectory
from rankup.agent.stopping import StopReason
from rankup.agent.tasks import Spawn
from rankup.agent.worker_group import WorkerGroup
from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control.plane import ControlPlane
from rankup.coordinator.recovery import REQUEUE
from rankup.inprocess.protocol import RUN_ID_VARIABLE
from rankup.job.events import Finish, NodeEvent, Placed, RanksAre, RanksChanged, Restart, Start
from rankup.job.failures import EXIT_PREFIX
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.launchers.launcher import Placement
from rankup.phrases import count
from rankup.report import Finding, Report


@dataclass
class _Running:
    """An attempt on this node, with what the coordinator has been told of it."""

    group: WorkerGroup
    start: Start
    node: Node
    first_rank: int
    ranks_are: RanksAre = "absent"


class AttemptRunner:
    """It knows the job only by its orders."""

    def __init__(
        self,
        config: RunConfig,
        plane: ControlPlane,
        directory: RunDirectory,
        checks: Checks,
        emit: Callable[[NodeEvent], None],
        spawn: Spawn,
    ) -> None:
        # The signals that have told rankup to end, with their times.
        self.signals: list[tuple[int, float]] = []
        self._config, self._plane, self._directory, self._checks = config, plane, directory, checks
        self._emit, self._spawn = emit, spawn
        self._running: _Running | None = None
        self._last_order: asyncio.Task[None] | None = None
        # The next attempt's launcher, with that attempt's number.
        self._standby: tuple[int, asyncio.Task[WorkerGroup]] | None = None
        self._earlier_blind_spots: set[str] = set()
        self._earlier_ledgers: set[str] = set()
        self._watches = self._takes_orders = True

    @property
    def group(self) -> WorkerGroup | None:
        """The processes of the running attempt."""
        return self._running.group if self._running else None

    @property
    def is_busy(self) -> bool:
        return bool(self._last_order and not self._last_order.done())

    @property
    def blind_spots(self) -> set[str]:
        """The keys of what the job's processes on this node could not see or change."""
        return self._earlier_blind_spots.union(self.group.blind_spots if self.group else ())

    def start(self, order: Start, node: Node, node_rank: int, nnodes: int) -> None:
        self._in_turn(self._start(order, node, node_rank, nnodes))

    def restart(self, order: Restart, then: Callable[[Finding | None], None]) -> None:
        """`then` hears once the attempt has ended here, and of processes that could not be ended."""
        if self.group:
            self.group.expect_end()
        self._in_turn(self._restart(order, then))

    def hold(self) -> None:
        if self.group:
            self._spawn(self.group.hold())

    def release(self) -> None:
        if self.group:
            self._spawn(self.group.release())

    def abandon(self) -> None:
        """This node's place may be another's by now, so its processes must not run again, even to save."""
        self.hold()
        if self.group:
            self.group.abandon()
        self._in_turn(self._end(StopReason.REPLACED))

    def when_idle(self, then: Callable[[], None]) -> None:
        async def call() -> None:
            then()

        self._in_turn(call())

    def stand_by(self, attempt: int) -> None:
        """Have this attempt's launcher import torch now."""
        if self._config.launcher.can_stand_by and not self._standby and self._takes_orders:
            self._standby = attempt, asyncio.create_task(self._stand_by(attempt))

    def kill_ranks(self, rays_world: str) -> None:
        """So that their launcher starts them again."""

        async def stop(group: WorkerGroup) -> None:
            await group.stop(StopReason.LAUNCHER_RESTARTS)

        if self.group and rays_world:
            self.group.kill_rays_world(rays_world)
        elif self.group:
            self._spawn(stop(self.group))

    def beat(self) -> None:
        if not (running := self._running) or self.is_busy or not self._takes_orders:
            return
        group, launcher, settings = running.group, self._config.launcher, self._config.policy
        group.beat(settings.patience)
        ranks = [each for each in group.ranks() if each.owner != "rank"]
        is_whole = len(ranks) == running.node.nproc
        if launcher.spec.node_rank is None and is_whole and ranks[0].rank != running.first_rank:
            running.first_rank = ranks[0].rank
            self._emit(Placed(running.first_rank))
        if (ranks_are := _ranks_are(ranks, running)) != running.ranks_are:
            running.ranks_are = ranks_are
            self._emit(RanksChanged(ranks_are))
        # Not before the job trains, whose start it would slow down.
        if (running.start.restarts < settings.max_restarts or settings.elastic) and group.has_trained:
            self.stand_by(running.start.attempt + 1)

    def give_up(self) -> None:
        """No report will show a failure, so every process must print its own."""
        self._watches = False
        if self.group:
            self.group.give_up()
        self.release()

    def expect_end(self) -> None:
        self._takes_orders = False
        if self.group:
            self.group.expect_end()

    async def finish(self, finish: Finish) -> int:
        """End what still runs. Returns the exit status of a command that failed by itself, else 0."""
        # The handler of a script that has not resumed would save over its checkpoint.
        if self.group and (self.group.is_held or finish.report.cause == CauseId.NOT_RESUMED):
            self.group.abandon()
        if self._last_order:
            await asyncio.wait([self._last_order])
        await self._take_standby(None)
        group = self.group
        ledgers = self._earlier_ledgers.union(group.training.ledgers if group else ())
        if finish.status:  # At once, since the scheduler may not wait for the ranks.
            await checkpoint_files.close_ledgers(ledgers, finish.status)
        if not group:
            return 0
        if finish.report.cause == CauseId.NOT_RESUMED:
            group.logs.note_exit(f"{EXIT_PREFIX}{finish.note}\n")
        was_held = group.is_held
        await group.stop(StopReason.JOB_ENDS, finish.signal, _culprits(finish.report), finish.last_save)
        await checkpoint_files.close_ledgers(ledgers, finish.status)
        if finish.status == REQUEUE and not was_held:
            await checkpoint_files.set_aside(group.training.unfinished)
        await group.flush(complete=not finish.status)
        return group.own_status

    def _in_turn(self, order: Coroutine[Any, Any, object]) -> None:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await asyncio.wait([earlier])
            await order

        self._last_order = self._spawn(after(self._last_order))

    async def _start(self, start: Start, node: Node, node_rank: int, nnodes: int) -> None:
        plane, launcher, plan = self._plane, self._config.launcher, start.plan
        if not self._takes_orders:
            return
        if not plan.store_port:
            plane.release_port()
        at_master_port = not plan.store_port or (start.forwarded and not plane.is_node_0)
        placement = Placement(
            node_rank,
            plane.address[1] if at_master_port else plan.store_port,
            one_port=plan.one_port,
            nnodes=nnodes,
            restartable=start.restartable,
        )
        relay = plane.relay_env() if plan.one_port else {}
        changes = {**self._checks.result.env, **environment.of_attempt(launcher, start, placement), **relay}
        changes[RUN_ID_VARIABLE] = plane.run_id
        await checkpoint_files.set_aside(start.torn)
        group = await self._take_standby(start.attempt)
        group = group or self._new_group(start.attempt if start.restartable else None)
        await group.start(node, launcher.command(placement), changes, self._checks.limits)
        self._running = _Running(group, start, node, node.first_rank)
        if not self._watches:
            group.give_up()

    async def _restart(self, restart: Restart, then: Callable[[Finding | None], None]) -> None:
        then(await self._end(StopReason.RESTART, restart))

    async def _end(self, reason: StopReason, restart: Restart | None = None) -> Finding | None:
        """Returns what could not be ended."""
        if not (running := self._running):
            return None
        group = running.group
        if restart:
            survivors = await group.stop(reason, culprits=_culprits(restart.report), save=restart.last_save)
        else:
            survivors = await group.stop(reason)
        self._earlier_ledgers |= group.training.ledgers
        await group.flush(complete=False)
        self._earlier_blind_spots, self._running = self.blind_spots, None
        if restart:
            asyncio.get_running_loop().run_in_executor(None, self._directory.keep, group.logs, restart.report)
        return _unkillable(running, survivors) if survivors else None

    def _new_group(self, attempt: int | None) -> WorkerGroup:
        logs, on_error = self._directory.logs(attempt), self._directory.keep_traceback
        return WorkerGroup(
            self._config.launcher,
            logs,
            self._emit,
            self.signals,
            reconsider=self._checks.reconsider,
            on_error=on_error,
        )

    async def _stand_by(self, attempt: int) -> WorkerGroup:
        group = self._new_group(attempt)
        await group.stand_by(self._checks.limits)
        return group

    async def _take_standby(self, attempt: int | None) -> WorkerGroup | None:
        """The launcher that is waiting for this attempt. Any other is stopped."""
        standby, self._standby = self._standby, None
        if standby:
            with contextlib.suppress(OSError):
                group = await standby[1]
                if standby[0] == attempt and group.is_standing_by(self._checks.limits):
                    return group
                await group.stop(StopReason.UNUSED)
        return None


def _ranks_are(ranks: Collection[RankSnapshot], running: _Running) -> RanksAre:
    if not all(each.exited for each in ranks):
        return "running"
    finished = len(ranks) >= running.node.nproc and all(each.state == "finished" for each in ranks)
    return "finished" if finished else "absent"


def _culprits(report: Report) -> tuple[int, ...]:
    return report.findings[0].ranks if report.findings else ()


def _unkillable(running: _Running, survivors: int) -> Finding:
    host, ranks = running.node.hostname, range(running.first_rank, running.first_rank + running.node.nproc)
    summary = f"SIGKILL has not ended {count(survivors, 'task')} on {host}: it is stuck."
    remedies = advise(CauseId.RANK_STALLED, Facts(under_rankup=True))
    return Finding(CauseId.RANK_STALLED, "certain", summary, tuple(ranks), (host,), remedies=remedies)
