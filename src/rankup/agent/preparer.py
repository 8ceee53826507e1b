"""This node's part before an attempt: it says that it is ready, and takes part in the preflight."""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import Callable, Coroutine
from typing import Any

from rankup.agent import notes
from rankup.agent.checks import Checks
from rankup.agent.config import RunConfig
from rankup.agent.tasks import Spawn
from rankup.control.cluster import Cluster
from rankup.control.plane import ControlPlane
from rankup.control.port import free_port
from rankup.job.events import NodeEvent, Prepare, Prepared, Ready
from rankup.job.nodes import Role
from rankup.job.state import JobState, Preparation
from rankup.report import Finding


class Preparer:
    """It runs one check at a time: a new one cancels the last."""

    def __init__(
        self,
        config: RunConfig,
        plane: ControlPlane,
        checks: Checks,
        emit: Callable[[NodeEvent], None],
        spawn: Spawn,
    ) -> None:
        self._config, self._plane, self._checks, self._emit, self._spawn = config, plane, checks, emit, spawn
        self._check: asyncio.Task[None] | None = None
        self._direct = True

    def join(self, late: bool) -> None:
        """A node that is `late` must pass the preflight alone."""
        self._begin(self._join(late))

    def warm_up(self) -> None:
        self._spawn(self._checks.warm_up())

    def say_ready(self, unfit: Finding | None) -> None:
        self._emit(Ready(self._direct, unfit))

    def prepare(self, order: Prepare, state: JobState) -> None:
        """`order` has been folded into `state`."""
        if self._plane.is_node_0:
            self._plane.bar_from_store(_addresses_of_lost_nodes(state))
        cluster = self._checks.begin({node: state.nodes[node].node for node in order.members}, order.number)
        self._begin(self._prepare(order, cluster, state.used_nccl))

    def cancel(self) -> None:
        if self._check:
            self._check.cancel()

    def _begin(self, check: Coroutine[Any, Any, None]) -> None:
        self.cancel()
        self._check = self._spawn(check)

    async def _join(self, late: bool) -> None:
        if self._config.policy.restarts:
            self._direct = await self._plane.reaches_other_ports()
        unfit = await self._checks.alone() if late else None
        if late and not unfit:
            notes.say("waiting for a place in the job")
        self.say_ready(unfit)

    async def _prepare(self, order: Prepare, cluster: Cluster, used_nccl: bool) -> None:
        failure = None
        if order.check:
            replaceable = frozenset(map(order.members.index, order.replaceable))
            failure = await self._checks.together(cluster, order.number == 1, used_nccl, replaceable)
        outcome = self._plan() if self._plane.is_node_0 and not failure else Preparation(failure)
        self._emit(Prepared(order.number, outcome))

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


def _addresses_of_lost_nodes(state: JobState) -> set[str]:
    nodes = state.nodes.values()
    in_use = {each.node.address for each in nodes if each.role is Role.ACTIVE}
    lost = {each.node.address for each in nodes if each.role is Role.LOST} - in_use
    return {address for address in lost if not ipaddress.ip_address(address.partition("%")[0]).is_loopback}
