"""The preflight before an attempt, and the repairs that it has proven."""

from __future__ import annotations

import contextlib
import functools
import os
import resource
from collections.abc import Iterator

from rankup.agent import notes, patching
from rankup.agent.config import RunConfig
from rankup.agent.main_thread import MainThread
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.loop import Loop
from rankup.control.messages import CLUSTER, Abort, Share
from rankup.control.plane import ControlPlane
from rankup.control.rendezvous import assemble
from rankup.job.spec import JobSpec, Node
from rankup.preflight import Preflight, preflight
from rankup.report import Finding, Report


class Checks:
    def __init__(self, config: RunConfig, loop: Loop, main_thread: MainThread) -> None:
        self.result = Preflight(Report("check", "ok"))
        self._config, self._loop, self._main_thread = config, loop, main_thread
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._cluster: Cluster | None = None
        self._nccl_worked = False
        # A quick node's first words can come before this one has begun.
        self._early: list[tuple[int, Share | Abort]] = []

    @property
    def limits(self) -> dict[int, int]:
        """The job's soft limits: those that rankup was started with, unless a repair raises one."""
        return {resource.RLIMIT_NOFILE: self._descriptors, **self.result.limits}

    def join(self, plane: ControlPlane) -> None:
        self._plane = plane
        plane.listen(CLUSTER, self._hear)

    def begin(self, members: dict[int, Node], number: int) -> Cluster:
        """The cluster for the preflight with this `number`."""
        cluster = self._cluster = Cluster(self._loop, self._plane, members, number)
        early, self._early = self._early, []
        for node, message in early:
            self._hear(node, message)
        return cluster

    async def together(self, cluster: Cluster, first: bool, used_nccl: bool) -> Finding | None:
        """Why the job cannot run on these nodes, if it cannot. Only the `first` check may be a cached one."""
        if not self._config.policy.check:
            return None
        # A script's own settings can make NCCL work where the preflight could not.
        self._nccl_worked |= used_nccl and any(
            each.backend == "nccl" for each in self.result.report.measurements
        )
        try:
            result = await self._main_thread.run(lambda: self._run(cluster, use_cache=first))
        except ClusterError as error:
            return error.finding
        # A check that could not be made takes no proven repair away.
        if first or any(check.outcome != "not checked" for check in result.report.checks):
            self.result = result
        return _failure(result)

    async def alone(self) -> Finding | None:
        """For a node that waits for a place, so that the job never counts on a broken one."""
        spec = self._config.launcher.spec

        def run() -> Preflight:
            with assemble(
                JobSpec(nproc=spec.nproc, first_local_rank=spec.first_local_rank), notes.say
            ) as cluster:
                return self._run(cluster, use_cache=False)

        if self._config.policy.check and (failure := _failure(result := await self._main_thread.run(run))):
            self.result = result
            return failure
        return None

    def _hear(self, node: int, message: Share | Abort) -> None:
        if self._cluster and message.epoch <= self._cluster.epoch:
            self._cluster.hear(node, message)
        else:
            self._early = [*self._early[-len(self._plane.nodes) :], (node, message)]

    def _run(self, cluster: Cluster, use_cache: bool) -> Preflight:
        config, launcher = self._config, self._config.launcher
        # The preflight must see the job's `ulimit -n`, unless the control plane itself needs more.
        lowers = not self._plane.leads or len(self._plane.nodes) * 4 < self._descriptors
        with _visible_gpus(launcher.gpus), _open_files_limit(self._descriptors if lowers else None):
            return preflight(
                cluster,
                backend=config.backend and patching.backend_to_probe(config.backend),
                fix=config.fix,
                min_busbw=config.min_busbw,
                use_cache=use_cache,
                probe_torch=launcher.uses_torch,
                say=notes.say,
                python=launcher.python,
                can_swap=functools.cache(lambda: patching.can_swap(launcher)),
                nccl_worked=self._nccl_worked,
            )


def _failure(result: Preflight) -> Finding | None:
    return result.report.findings[0] if result.report.status == "failed" else None


@contextlib.contextmanager
def _open_files_limit(soft: int | None) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft or before[0], before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def _visible_gpus(gpus: str) -> Iterator[None]:
    """The probes must see the GPUs that the launcher will give its ranks."""
    name, before = "CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        os.environ[name] = gpus
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before
