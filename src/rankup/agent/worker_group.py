"""One attempt's processes on this node. The rest of the agent knows them through this class alone."""

from __future__ import annotations

import asyncio
import json
import os
import signal
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from rankup.agent import environment
from rankup.agent.blindness import Blindness
from rankup.agent.directory import Logs
from rankup.agent.monitor import Launch, RankMonitor, Reconsider
from rankup.agent.output import Output
from rankup.agent.satellites import AskHeartbeats, KillWorld, Satellites
from rankup.agent.stopping import EXIT_HANDLERS, Stopper, StopReason
from rankup.agent.tasks import Tasks
from rankup.agent.training import TrainingMonitor
from rankup.agent.tree import ProcessTree
from rankup.agent.worlds import Worlds
from rankup.inprocess.protocol import MAIN_WORLD
from rankup.job.events import CollectProfiles, Failed, NodeEvent
from rankup.job.failures import STOP_LINE, Excerpt, exit_status
from rankup.job.profiles import RankProfile
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.job.training import LastSave
from rankup.launchers.launcher import Command, Launcher

_NO_SAVE = LastSave()


class WorkerGroup:
    """Call `start`, with or without `stand_by` before it, then `stop` and `flush`."""

    def __init__(
        self,
        launcher: Launcher,
        logs: Logs,
        emit: Callable[[NodeEvent], None],
        signals: Sequence[tuple[int, float]],
        reconsider: Reconsider | None = None,
        on_error: Callable[[Exception], object] = lambda _: None,
    ) -> None:
        """`signals` gains each signal that tells rankup to end, with its time."""
        self.logs = logs
        # As a shell reports it, if the command failed by itself and is no launcher. Otherwise 0.
        self.own_status = 0
        self._launcher, self._signals = launcher, signals
        # Such a launcher's own account of a failure, and its exit status, add nothing to the report.
        self._is_parent = launcher.ranks_are == "its children"
        self._output, self._tasks = Output(), Tasks(on_error)
        self._emit, self._worlds = emit, Worlds(emit)
        self._satellites = Satellites(self._hear_of_ray, on_error)
        self._monitor = RankMonitor(
            logs,
            self._output,
            partial(self._worlds.tell, self),
            on_error,
            reconsider,
            self._allows_signal,
            self._satellites.variables,
        )
        # The pipe to a launcher that stands by.
        self._orders: int | None = None

    @property
    def status(self) -> int | None:
        """The command's, negative for a signal. None while it runs."""
        return self._tree.status

    @property
    def blind_spots(self) -> Collection[str]:
        return self._monitor.blind_spots

    @property
    def training(self) -> TrainingMonitor:
        return self._monitor.training

    @property
    def has_trained(self) -> bool:
        return any(rank.heartbeats.completed for rank in self._monitor.ranks())

    @property
    def is_held(self) -> bool:
        return self._stopper.is_held

    async def stand_by(self, limits: Mapping[int, int]) -> None:
        """Start the launcher early, so that it has imported torch by the time that a restart needs it."""
        theirs, self._orders = os.pipe()
        try:
            await self._spawn(self._launcher.standby(theirs), {}, limits, [theirs])
        finally:
            os.close(theirs)

    def is_standing_by(self, limits: Mapping[int, int]) -> bool:
        return self._orders is not None and self.status is None and limits == self._limits

    async def start(
        self, node: Node, command: Command, changes: environment.Changes, limits: Mapping[int, int]
    ) -> None:
        changes = {**command.env, **changes}
        self.logs.open()
        if self._orders is None:
            await self._spawn(command.argv, changes, limits)
        else:
            orders, self._orders = self._orders, None
            await asyncio.to_thread(_write, orders, json.dumps([command.argv, changes]))
        self._monitor.start(Launch(node, self._tree.pid, self._launcher.ranks_are))
        self._blindness = Blindness(self._launcher, changes, self._emit)
        self._tasks.spawn(self._report_exit())
        self._tasks.spawn(self.logs.nccl.keep_trimmed())
        self._tasks.spawn(self._stopper.saves.survey())

    def beat(self, patience: float) -> None:
        """Ask for heartbeats. `patience` is how long the job may stand still before anything is done."""
        if not (self._monitor.is_ending or self.is_held):
            self._monitor.beat(patience)
            self._satellites.send(AskHeartbeats(patience))
            self._blindness.look(self.ranks(), self._satellites.are_expected, patience)

    def ranks(self) -> tuple[RankSnapshot, ...]:
        """As their last heartbeats show them, in order."""
        return self._monitor.last_seen() + self._satellites.last_seen()

    def pids(self, world: str = MAIN_WORLD) -> dict[int, int]:
        """The rank of each of the world's processes on this host."""
        return {rank.pid: rank.rank for rank in self._monitor.roster.alive() if rank.world == world}

    async def snapshots(self) -> tuple[RankSnapshot, ...]:
        own, of_ray = await asyncio.gather(self._monitor.snapshots(), self._satellites.snapshots())
        return own + of_ray

    async def profiles(self, order: CollectProfiles) -> tuple[RankProfile, ...]:
        return await self._monitor.profiles(order)

    async def nccl_excerpts(self) -> tuple[Excerpt, ...]:
        own = await self._monitor.nccl_excerpts(await self._tree.processes())
        return own + self._satellites.nccl_excerpts()

    async def pass_on(self, number: int, at: float) -> None:
        await self._stopper.pass_on(number, at)

    def kill_rays_world(self, world: str) -> None:
        self.logs.note_exit(STOP_LINE)
        self._worlds.failed.add(world)
        self._satellites.send(KillWorld(world))

    def hold(self) -> Coroutine[Any, Any, None]:
        """Keep every process still. A `stop` does not get on until `release` or `abandon`."""
        return self._stopper.hold()

    async def release(self) -> None:
        await self._stopper.release()

    def abandon(self) -> None:
        """From now on any `stop` is SIGKILL at once, even one under way."""
        self.expect_end()
        self._stopper.is_abandoned = True

    def resize(self) -> None:
        self._output.resize()

    def give_up(self) -> None:
        self._monitor.give_up()

    def expect_end(self) -> None:
        """From now on no failure is news."""
        self._monitor.expect_end()
        self._launcher_errors.muted = self._is_parent or self._orders is not None

    async def stop(
        self,
        reason: StopReason,
        number: int = signal.SIGTERM,
        culprits: Collection[int] = (),
        save: LastSave = _NO_SAVE,
    ) -> int:
        """`number` is the signal that they get first. Returns how many processes survive SIGKILL."""
        if reason is StopReason.LAUNCHER_RESTARTS:
            return await self._stopper.stop(reason, number, culprits, save)
        self.expect_end()
        # A launcher may have died of the scheduler's signal, while its ranks are still to save.
        if reason is not StopReason.UNUSED and (self.status is None or save.by_all):
            self.logs.note_exit(STOP_LINE)
        try:
            return await self._stopper.stop(reason, number, culprits, save)
        finally:
            if self._orders is not None:
                os.close(self._orders)
                self._orders = None
            self._monitor.close()
            self._satellites.close()
            self.training.close()
            self._tasks.cancel()

    async def flush(self, complete: bool) -> None:
        """Pass on the last of the output. All of it is waited for only if it must be `complete`."""
        await asyncio.to_thread(self._output.drain, 3600 if complete else EXIT_HANDLERS)
        await asyncio.to_thread(self.logs.close)

    async def _spawn(
        self,
        argv: list[str],
        changes: environment.Changes,
        limits: Mapping[int, int],
        inherited: Sequence[int] = (),
    ) -> None:
        def spawn() -> ProcessTree:
            env = environment.changed(
                environment.base(self._launcher, self.logs, self._monitor.address), changes
            )
            taps = self._output.tap([1, 2], self.logs.log("command"), keep_apart=self._is_parent)
            self._launcher_errors = taps[1][1]
            try:
                return ProcessTree(argv, env, limits, [fd for fd, _ in taps], inherited)
            finally:
                for fd, _ in taps:
                    os.close(fd)

        self._tree, self._limits = await asyncio.to_thread(spawn), limits
        self._stopper = Stopper(self._launcher, self._tree, self._monitor, self._signals, self._tasks)
        await self._tree.started()

    async def _allows_signal(self, number: int, within: float) -> bool:
        return await self._stopper.allows(number, within)

    def _hear_of_ray(self, satellite: object, event: NodeEvent) -> None:
        if self._monitor.is_ending:
            return
        if isinstance(event, Failed) and (failure := event.failure).rank is not None:
            self.logs.note_exit(failure.log_line)
            log = self.logs.of_rank(failure.rank, failure.world)
            log.write(failure.traceback.encode(errors="replace"))
        self._worlds.tell(satellite, event)

    async def _report_exit(self) -> None:
        # vLLM exits with 0 even when its engine has died.
        status = await self._tree.wait() or int(self._launcher.serves and self._monitor.has_failed)
        if not (self._monitor.is_ending or self._is_parent):
            self.own_status = exit_status(status)
        await self._monitor.command_ended(status)


def _write(fd: int, text: str) -> None:
    with open(fd, "w") as pipe:
        pipe.write(text)
