"""Carries out the actions that begin and end attempts on this node, one after another."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from rankup.agent import environment, notes
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.directory import RunDirectory
from rankup.agent.worker_group import WorkerGroup
from rankup.causes import Facts, advise
from rankup.control.cluster import Cluster
from rankup.control.plane import ControlPlane
from rankup.control.port import free_port
from rankup.job import events
from rankup.job.events import Action, Finish, NodeEvent, Restart, Start
from rankup.job.failures import exit_status
from rankup.job.nodes import Role
from rankup.job.state import JobState, Phase, Preparation
from rankup.launchers.launcher import Placement
from rankup.phrases import count
from rankup.report import Finding

_TRIM_EVERY = 5.0


class AttemptRunner:
    def __init__(
        self,
        config: RunConfig,
        plane: ControlPlane,
        directory: RunDirectory,
        checks: Checks,
        state: JobState,
        emit: Callable[[NodeEvent], None],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        # The processes of the running attempt.
        self.group: WorkerGroup | None = None
        # The signals that have told rankup to end, with their times.
        self.signals: list[tuple[int, float]] = []
        # The keys of what the job's processes on this node could not see or change.
        self.blind_spots: set[str] = set()
        self._config, self._plane, self._directory, self._checks = config, plane, directory, checks
        self._state, self._emit, self._spawn = state, emit, spawn
        self._turn = asyncio.Lock()
        self._unfinished_orders = 0
        self._check: asyncio.Task[None] | None = None
        self._standby: asyncio.Task[WorkerGroup] | None = None
        self._trimming: asyncio.Future[None] | None = None
        self._trimmed_at = time.monotonic()
        self._direct = True
        self._preparing = self._given_up = self._over = False

    @property
    def is_busy(self) -> bool:
        return self._unfinished_orders > 0

    def begin(self) -> None:
        self._begin_check(self._become_ready())

    def carry_out(self, action: Action) -> None:
        state, me = self._state, self._state.nodes[self._state.here]
        is_member = me.role is Role.ACTIVE
        if isinstance(action, events.Prepare) and is_member:
            cluster = self._checks.begin(
                {node: state.nodes[node].node for node in action.members}, action.number
            )
            self._preparing = True
            self._begin_check(self._prepare(action, cluster))
        elif isinstance(action, events.Exclude) and self._check and self._preparing:
            # A preflight is void once one of its nodes is excluded.
            if state.phase is not Phase.PREPARING:
                self._check.cancel()
        elif isinstance(action, events.KillRanks) and self.group:
            self.group.kill_ranks()
        elif isinstance(action, (Start, Restart)) and is_member:
            if isinstance(action, Restart) and self.group:
                self.group.expect_end()
            self._unfinished_orders += 1
            self._spawn(self._in_turn(action))

    def beat(self) -> None:
        if not (group := self.group) or group.monitor.stopping.is_set():
            return
        group.monitor.ask_for_heartbeats(self._state.settings.first_look)
        ranks, node = group.monitor.ranks(), self._state.nodes[self._state.here].node
        launcher, settings = self._config.launcher, self._state.settings
        if launcher.spec.node_rank is None and len(ranks) == node.nproc and ranks[0].rank != node.first_rank:
            self._emit(events.Placed(ranks[0].rank))
        # Not before the job trains, whose start it would slow down.
        wanted = launcher.can_stand_by and (self._state.restarts < settings.max_restarts or settings.elastic)
        if wanted and not self._standby and any(rank.heartbeats.completed for rank in ranks):
            self._standby = asyncio.create_task(self._stand_by(self._state.attempt.number + 1))
        if time.monotonic() - self._trimmed_at > _TRIM_EVERY and (
            not self._trimming or self._trimming.done()
        ):
            self._trimmed_at = time.monotonic()
            self._trimming = asyncio.ensure_future(asyncio.to_thread(group.logs.trim_nccl_logs))

    def give_up(self) -> None:
        self._given_up = True
        if self.group:
            self.group.monitor.given_up = True

    def expect_end(self) -> None:
        self._over = True
        if self._check:
            self._check.cancel()
        if self.group:
            self.group.expect_end()

    async def finish(self, finish: Finish) -> int:
        """End what still runs. Returns the exit status of a command that failed by itself, else 0."""
        while self.is_busy:
            await asyncio.sleep(0.01)
        if standby := await self._take_standby():
            await standby.discard()
        if not (group := self.group):
            return 0
        culprits = finish.report.findings[0].ranks if finish.report.findings else ()
        await group.stop(finish.signal, culprits, restarting=False)
        await group.flush(complete=not finish.status)
        return exit_status(group.tree.status or 0) if group.ended_itself and not group.is_parent else 0

    def all_blind_spots(self) -> set[str]:
        return self.blind_spots.union(self.group.monitor.blind_spots if self.group else ())

    async def _in_turn(self, order: Start | Restart) -> None:
        try:
            async with self._turn:
                await (self._start(order) if isinstance(order, Start) else self._restart(order))
        finally:
            self._unfinished_orders -= 1

    def _begin_check(self, work: Coroutine[Any, Any, None]) -> None:
        if self._check:
            self._check.cancel()
        self._check = self._spawn(work)

    async def _become_ready(self) -> None:
        if self._state.settings.restarts:
            self._direct = await self._plane.reaches_other_ports()
        late = self._plane.nodes[self._plane.here].late
        unfit = await self._checks.alone() if late else None
        if late and not unfit:
            notes.say("waiting for a place in the job")
        self._emit(events.Ready(self._direct, unfit))

    async def _prepare(self, action: events.Prepare, cluster: Cluster) -> None:
        if self._plane.is_node_0:
            self._plane.bar_from_store(self._barred_addresses())
        failure = None
        if action.check:
            used_nccl = any(call.on_gpu for rank in self._state.ranks.values() for call in rank.collectives)
            failure = await self._checks.together(cluster, first=action.number == 1, used_nccl=used_nccl)
        outcome = self._plan() if self._plane.is_node_0 and not failure else Preparation(failure)
        self._emit(events.Prepared(action.number, outcome))

    def _plan(self) -> Preparation:
        """Node 0 hands its port to the store, unless it must go on listening there."""
        config, plane, checked = self._config, self._plane, self._checks.result
        several = config.launcher.spec.max_nodes > 1
        # With no preflight to say whether our backend needs the relay, it must have one.
        one_port = checked.one_port or (not config.policy.check and config.backend == "rankup" and several)
        if several and (one_port or config.policy.restarts):
            # A new port each time, which the ranks of an earlier attempt do not know.
            plane.route_store(store_port := free_port())
        else:
            plane.release_port()
            store_port = 0
        replaces = () if config.backend else checked.replaces
        return Preparation(None, store_port, one_port, checked.backend or config.backend, replaces)

    def _barred_addresses(self) -> set[str]:
        nodes = self._state.nodes.values()
        in_use = {each.node.address for each in nodes if each.role is Role.ACTIVE}
        barred = {each.node.address for each in nodes if each.role is Role.LOST} - in_use
        return {
            address for address in barred if not ipaddress.ip_address(address.partition("%")[0]).is_loopback
        }

    async def _start(self, start: Start) -> None:
        state, plane, launcher, plan = self._state, self._plane, self._config.launcher, start.plan
        if self._over:
            return
        if not plan.store_port:
            plane.release_port()
        at_master_port = not plan.store_port or (start.forwarded and not plane.is_node_0)
        placement = Placement(
            state.members.index(state.here),
            plane.address[1] if at_master_port else plan.store_port,
            one_port=plan.one_port,
            nnodes=len(state.members),
            restartable=start.restartable,
        )
        relay = plane.relay_env() if plan.one_port else {}
        changes = {**self._checks.result.env, **environment.of_attempt(launcher, start, placement), **relay}
        limits, group = self._checks.limits, await self._take_standby()
        if group and not (group.is_standing_by(limits) and self._standby_number == start.attempt):
            await group.discard()
            group = None
        group = group or self._new_group(start.attempt if start.restartable else None)
        await group.start(state.nodes[state.here].node, launcher.command(placement), changes, limits)
        group.monitor.given_up, self.group = self._given_up, group

    async def _restart(self, restart: Restart) -> None:
        survivors = 0
        if group := self.group:
            culprits = restart.report.findings[0].ranks if restart.report.findings else ()
            survivors = await group.stop(signal.SIGTERM, culprits, restarting=True)
            await group.flush(complete=False)
            self.blind_spots, self.group = self.all_blind_spots(), None
            asyncio.get_running_loop().run_in_executor(None, self._directory.keep, group.logs, restart.report)
        self._emit(events.Ready(self._direct, self._unkillable(survivors) if survivors else None))

    def _unkillable(self, survivors: int) -> Finding:
        node = self._state.nodes[self._state.here].node
        summary = f"SIGKILL has not ended {count(survivors, 'task')} on {node.hostname}: it is stuck."
        remedies = advise("rank-stalled", Facts(under_rankup=True))
        return Finding(
            "rank-stalled", "certain", summary, tuple(node.ranks), (node.hostname,), remedies=remedies
        )

    def _new_group(self, attempt: int | None) -> WorkerGroup:
        return WorkerGroup(self._config.launcher, self._directory.logs(attempt), self._emit, self.signals)

    async def _stand_by(self, attempt: int) -> WorkerGroup:
        self._standby_number = attempt
        group = self._new_group(attempt)
        await group.stand_by(self._checks.limits)
        return group

    async def _take_standby(self) -> WorkerGroup | None:
        standby, self._standby = self._standby, None
        with contextlib.suppress(OSError):
            return await standby if standby else None
        return None
