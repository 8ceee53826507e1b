"""The preflight before an attempt, and the repairs that it has proven."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import resource
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from rankup.agent import notes, patching, script_check
from rankup.agent.config import RunConfig
from rankup.agent.main_thread import MainThread
from rankup.cause_id import CauseId
from rankup.control.cluster import Cluster, ClusterError
from rankup.control.loop import Loop
from rankup.control.messages import CLUSTER, Abort, Share
from rankup.control.plane import ControlPlane
from rankup.control.rendezvous import assemble
from rankup.inprocess import swap
from rankup.inprocess.protocol import PROVISIONAL_REPAIR_VARIABLE, Reconsider
from rankup.job.spec import JobSpec, Node
from rankup.phrases import listing
from rankup.preflight import Preflight, preflight
from rankup.preflight.handler import WarmProbe
from rankup.preflight.messages import ScriptSettings
from rankup.report import Finding, Report

# A probe that no preflight has used after this long only takes memory.
_KEPT_WARM = 120.0


class Checks:
    def __init__(self, config: RunConfig, loop: Loop, main_thread: MainThread) -> None:
        self.result = Preflight(Report("check", "ok"))
        self._config, self._loop, self._main_thread = config, loop, main_thread
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._cluster: Cluster | None = None
        self._nccl_worked = False
        # What the script sets for each of this node's ranks, once a check has run with that.
        self._script: tuple[ScriptSettings, ...] = ()
        self._gatherings: dict[str, script_check.Gathering] = {}
        # Only the main thread touches it.
        self._warm_probe: WarmProbe | None = None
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
        early, self._early, self._gatherings = self._early, [], {}
        for node, message in early:
            self._hear(node, message)
        return cluster

    async def warm_up(self) -> None:
        """Have the next preflight's probe import torch now."""

        def start() -> None:
            with contextlib.suppress(OSError), self._as_the_job(launcher.gpus):
                self._warm_probe = self._warm_probe or WarmProbe(launcher.python)

        launcher = self._config.launcher
        if self._config.policy.check and launcher.uses_torch and not self._script:
            await self._main_thread.run(start)
            await asyncio.sleep(_KEPT_WARM)
            await self._main_thread.run(self.close)

    def close(self) -> None:
        """On the main thread."""
        if warm := self._take_warm_probe():
            warm.close()

    async def together(
        self, cluster: Cluster, first: bool, used_nccl: bool, replaceable: frozenset[int] = frozenset()
    ) -> Finding | None:
        """Why the job cannot run on these nodes, if it cannot. Only the `first` check may be a cached one.

        A fault of the `replaceable` nodes fails the check where its repair would be costly.
        """
        if not self._config.policy.check:
            return None
        # A script's own settings can make NCCL work where the preflight could not.
        self._nccl_worked |= used_nccl and any(
            each.backend == "nccl" for each in self.result.report.measurements
        )
        try:
            result = await self._main_thread.run(
                lambda: self._run(cluster, self._script, use_cache=first, replaceable=replaceable)
            )
        except ClusterError as error:
            return error.finding
        # A check that could not be made takes no proven repair away.
        if first or any(check.outcome != "not checked" for check in result.report.checks):
            self.result = result
        return _failure(result)

    async def alone(self) -> Finding | None:
        """For a node that waits for a place, so that the job never counts on a broken one."""

        def run() -> Preflight:
            with self._cluster_of_one(self._config.launcher.spec.nproc) as cluster:
                return self._run(cluster, ())

        if self._config.policy.check and (failure := _failure(result := await self._main_thread.run(run))):
            self.result = result
            return failure
        return None

    async def reconsider(self, message: Reconsider) -> script_check.EnvChanges:
        """What a rank of a repaired job must change, now that the script's own settings are known."""
        cluster, world = self._cluster, message["world_size"]
        # On several nodes, nothing says how many ranks of another world are on this one.
        if (
            not cluster
            or world < 2
            or (cluster.size > 1 and world != sum(each.nproc for each in cluster.nodes))
        ):
            return {}
        gathering = self._gatherings.get(message["world"])
        if not (gathering and gathering.is_open):
            size = cluster.nodes[cluster.index].nproc if cluster.size > 1 else world
            gathering = script_check.Gathering(size, functools.partial(self._check_again, cluster))
            self._gatherings[message["world"]] = gathering
        return await gathering.join(message)

    async def _check_again(
        self, cluster: Cluster, messages: Sequence[Reconsider]
    ) -> Mapping[int, script_check.EnvChanges]:
        old, launcher = self.result, self._config.launcher
        given = dict(old.env)
        if launcher.gpus and launcher.serves:
            # Its workers see every GPU, and take those that were tested.
            messages = [{**message, "gpu": None} for message in messages]
        elif launcher.gpus:
            given["CUDA_VISIBLE_DEVICES"] = launcher.gpus
        script = tuple(
            script_check.script_settings(message, place, given)
            for place, message in enumerate(messages, launcher.spec.first_local_rank)
        )
        try:
            new = await self._main_thread.run(lambda: self._run_for_script(cluster, script))
        except ClusterError:
            new = None
        if new is None or not new.conclusive:
            notes.say("the repair stays: it could not be tested with the script's own settings")
            return {}
        if new is not old and not new.provisional:
            notes.say("the repair is withdrawn: the job runs with the script's own settings alone")
        self.result, self._script = new, script
        backend: dict[str, str | None] = {}
        if new.replaces != old.replaces:
            backend[swap.BACKEND_VARIABLE] = new.backend or self._config.backend
            backend[swap.REPLACES_VARIABLE] = "" if self._config.backend else ",".join(new.replaces)
        return {
            message["rank"]: script_check.replacing(old.env, new.env, own) | backend
            for message, own in zip(messages, script, strict=True)
        }

    def _run_for_script(self, cluster: Cluster, script: tuple[ScriptSettings, ...]) -> Preflight:
        """The result so far, if its trials have run as the script will."""
        if not script:
            raise cluster.abort(
                cluster.blame(CauseId.RANK_MISSING, [cluster.index], "lacks some of its ranks.")
            )
        tested = self._script or (ScriptSettings(),) * cluster.nodes[cluster.index].nproc
        if not any(cluster.all_gather(script != tested, script_check.GATHER_TIME)):
            return self.result
        names = sorted({name for each in script for name in each.env})
        notes.say(f"testing again with the script's own {listing(names) or 'settings and GPUs'}")
        if cluster.size > 1:
            return self._run(cluster, script, started=True)
        with self._cluster_of_one(len(script)) as alone:
            return self._run(alone, script, started=True)

    def _take_warm_probe(self) -> WarmProbe | None:
        warm, self._warm_probe = self._warm_probe, None
        return warm

    @contextlib.contextmanager
    def _as_the_job(self, gpus: str) -> Iterator[None]:
        # The preflight must see the job's `ulimit -n`, unless the control plane itself needs more.
        lowers = not self._plane.is_node_0 or len(self._plane.nodes) * 4 < self._descriptors
        with _visible_gpus(gpus), _open_files_limit(self._descriptors if lowers else None):
            yield

    def _cluster_of_one(self, ranks: int) -> Cluster:
        first = self._config.launcher.spec.first_local_rank
        return assemble(JobSpec(nproc=ranks, first_local_rank=first), notes.say)

    def _hear(self, node: int, message: Share | Abort) -> None:
        if self._cluster and message.epoch <= self._cluster.epoch:
            self._cluster.hear(node, message)
        else:
            self._early = [*self._early[-len(self._plane.nodes) :], (node, message)]

    def _run(
        self,
        cluster: Cluster,
        script: Sequence[ScriptSettings],
        *,
        use_cache: bool = False,
        replaceable: frozenset[int] = frozenset(),
        started: bool = False,
    ) -> Preflight:
        config, launcher = self._config, self._config.launcher
        chosen = {each.env.get("CUDA_VISIBLE_DEVICES") for each in script}
        gpus = (chosen.pop() if len(chosen) == 1 else "") or launcher.gpus
        # Ranks that have started can keep our backend, but cannot be given it.
        can_swap = (lambda: bool(self.result.backend)) if started else lambda: patching.can_swap(launcher)
        with self._as_the_job(gpus):
            result = preflight(
                cluster,
                backend=config.backend and patching.backend_to_probe(config.backend),
                fix=config.fix,
                min_busbw=config.min_busbw,
                use_cache=use_cache,
                probe_torch=launcher.uses_torch,
                say=notes.say,
                python=launcher.python,
                can_swap=functools.cache(can_swap),
                nccl_worked=self._nccl_worked,
                replaceable=replaceable,
                script=script,
                started=started,
                warm_probe=None if started else self._take_warm_probe(),
            )
        wait = {PROVISIONAL_REPAIR_VARIABLE: str(script_check.RANKS_PATIENCE)} if result.provisional else {}
        return replace(result, env={**result.env, **wait})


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
