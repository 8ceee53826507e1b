"""One attempt's processes on this node: start them, pass signals on, and end them."""

from __future__ import annotations

import asyncio
import json
import os
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from rankup.agent import environment
from rankup.agent.directory import Logs
from rankup.agent.monitor import RankMonitor
from rankup.agent.output import Output
from rankup.agent.stopping import StopReason
from rankup.agent.tree import ProcessTree
from rankup.diagnose import activity
from rankup.host.processes import read_stat, send_signal
from rankup.inprocess.protocol import Reconsider
from rankup.job.events import CollectProfiles, CommandEnded, Failed, NodeEvent
from rankup.job.failures import Excerpt, ProcessFailure, exit_status
from rankup.job.profiles import RankProfile
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.launchers.launcher import Command, Launcher

# How long a failed rank's exit handlers may take, and what a finished job's helpers get to end in.
_EXIT_HANDLERS, _STRAGGLERS = 10.0, 5.0
_IDLE_LAUNCHER = 3.0
# Ranks that stand in a collective this long after a signal cannot act on it.
_BLOCKED_FOR = 1.0


class WorkerGroup:
    def __init__(
        self,
        launcher: Launcher,
        logs: Logs,
        emit: Callable[[NodeEvent], None],
        signals: list[tuple[int, float]],
        reconsider: Callable[[Reconsider], Awaitable[environment.Changes]] | None = None,
        on_error: Callable[[Exception], object] | None = None,
    ) -> None:
        """`signals` gains each signal that tells rankup to end, with its time."""
        self.logs, self.output = logs, Output()
        self.monitor = RankMonitor(logs, self.output, emit)
        self.ended_itself = False
        self._launcher, self._emit, self._signals = launcher, emit, signals
        # Such a launcher's own account of a failure, and its exit status, add nothing to the report.
        self.is_parent = launcher.ranks_are == "its children"
        self._env = environment.base(launcher, logs, self.monitor.address)
        self._orders: int | None = None
        self._host = ""

    @property
    def status(self) -> int | None:
        return self.tree.status

    @property
    def own_status(self) -> int:
        return exit_status(self.tree.status or 0) if self.ended_itself and not self.is_parent else 0

    @property
    def blind_spots(self) -> Collection[str]:
        return self.monitor.blind_spots.keys()

    @property
    def has_trained(self) -> bool:
        return any(rank.heartbeats.completed for rank in self.monitor.ranks())

    def beat(self, patience: float) -> None:
        if not self.monitor.stopping.is_set():
            self.monitor.ask_for_heartbeats(patience)

    def ranks(self) -> tuple[RankSnapshot, ...]:
        return tuple(
            RankSnapshot(
                rank.rank,
                self._host,
                rank.state,
                frames=rank.heartbeats.frames if rank.state in ("running", "stopped") else (),
                answered=not rank.unanswered_since or time.monotonic() - rank.unanswered_since < 1,
                waited=rank.heartbeats.longest_wait,
            )
            for rank in self.monitor.ranks()
        )

    def pids(self) -> dict[int, int]:
        return {rank.pid: rank.rank for rank in self.monitor.living()}

    async def snapshots(self) -> tuple[RankSnapshot, ...]:
        return await self.monitor.snapshots()

    async def profiles(self, order: CollectProfiles) -> tuple[RankProfile, ...]:
        return await self.monitor.profiler.collect(self.monitor.living(), order)

    async def nccl_excerpts(self) -> tuple[tuple[int | None, Excerpt], ...]:
        ranks = self.pids()

        def read() -> tuple[tuple[int | None, Excerpt], ...]:
            pids = self.tree.processes()
            return tuple((ranks.get(pid), each) for pid in pids for each in self.logs.nccl_excerpts(pid))

        return await asyncio.to_thread(read)

    def resize(self) -> None:
        self.output.resize()

    def give_up(self) -> None:
        self.monitor.given_up = True

    async def stand_by(self, limits: Mapping[int, int]) -> None:
        """Start the launcher early, so that it has imported torch by the time that a restart needs it."""
        theirs, self._orders = os.pipe()
        try:
            await self._spawn(self._launcher.standby(theirs), self._env, limits, [theirs])
        finally:
            os.close(theirs)

    def is_standing_by(self, limits: Mapping[int, int]) -> bool:
        return self._orders is not None and self.tree.status is None and limits == self._limits

    async def start(
        self, node: Node, command: Command, changes: environment.Changes, limits: Mapping[int, int]
    ) -> None:
        changes, self._host = {**command.env, **changes}, node.hostname
        await asyncio.to_thread(self.logs.open)
        if self._orders is None:
            await self._spawn(command.argv, environment.changed(self._env, changes), limits)
        else:
            orders, self._orders = self._orders, None
            await asyncio.to_thread(_write, orders, json.dumps([command.argv, changes]))
        self.monitor.start(node, self.tree.pid, self._launcher.ranks_are)
        self._waiter = asyncio.create_task(self._report_exit(node))

    async def pass_on(self, number: int, at: float) -> None:
        """For a signal that does not end the job."""
        if not await self.tree.all_got(number, at):
            send_signal(self._recipients(number), number)

    def kill_ranks(self) -> None:
        send_signal((rank.pid for rank in self.monitor.living()), signal.SIGKILL)

    def expect_end(self) -> None:
        """From now on no failure is news."""
        self.monitor.stopping.set()
        self._launcher_errors.muted = self.is_parent

    async def stop(
        self,
        reason: StopReason | int,
        number: Any = signal.SIGTERM,
        culprits: Collection[int] = (),
        restarting: bool = False,
    ) -> int:
        """Send the signal `number`, and kill what outlasts its grace. Returns how many processes survive."""
        if isinstance(reason, int):
            return await self.end(reason, number, restarting)
        if reason is StopReason.UNUSED:
            return await self.discard()
        if reason is StopReason.LAUNCHER_RESTARTS:
            self.kill_ranks()
            return 0
        return await self.end(number, culprits, reason is StopReason.RESTART)

    async def end(self, number: int, culprits: Collection[int], restarting: bool) -> int:
        self.expect_end()
        try:
            await self._wind_down(number, culprits, restarting)
        finally:
            survivors = await self.discard()
        return survivors

    async def discard(self) -> int:
        if self._orders is not None:
            self._launcher_errors.muted = True
        survivors = await self.tree.kill_all()
        if self._orders is not None:
            os.close(self._orders)
        self.monitor.close()
        return survivors

    async def flush(self, complete: bool) -> None:
        """Pass on the last of the output. All of it is waited for only if it must be `complete`."""
        await asyncio.to_thread(self.output.drain, 3600 if complete else _EXIT_HANDLERS)
        await asyncio.to_thread(self.logs.close)

    async def _spawn(
        self,
        argv: list[str],
        env: Mapping[str, str],
        limits: Mapping[int, int],
        inherited: list[int] | None = None,
    ) -> None:
        taps = self.output.tap([1, 2], self.logs.log("command"), keep_apart=self.is_parent)
        self._launcher_errors, self._limits = taps[1][1], limits
        try:
            self.tree = ProcessTree(argv, env, limits, [fd for fd, _ in taps], inherited or ())
        finally:
            for fd, _ in taps:
                os.close(fd)
        await self.tree.started()

    async def _report_exit(self, node: Node) -> None:
        await self.tree.exited.wait()
        monitor = self.monitor
        self.ended_itself = not monitor.stopping.is_set()
        if (status := self.tree.status) and self.ended_itself:
            await monitor.report_the_dead()
            rank = node.first_rank if self._launcher.ranks_are == "itself" else None
            logs = await monitor.last_output("command")
            monitor.tell(Failed(ProcessFailure("exited", node.hostname, rank, status, logs=logs, fatal=True)))
        monitor.tell(CommandEnded())

    async def _wind_down(self, number: int, culprits: Collection[int], restarting: bool) -> None:
        tree, monitor = self.tree, self.monitor
        leaving = [rank for rank in monitor.living() if rank.raised and rank.rank in culprits]
        await self._wait(lambda: all(rank.said_goodbye or rank.ended for rank in leaving), _EXIT_HANDLERS)

        deadline = time.monotonic() + self._launcher.grace
        first = self._recipients(number)
        # A second signal may cut short the checkpoint that the first began.
        if not any([await tree.all_got(number, at) for caught, at in self._signals if caught == number]):
            send_signal(first, number)
        send_signal((rank.pid for rank in monitor.living()), signal.SIGCONT)
        if restarting and monitor.ranks():
            await self._wait_while_ranks_can_act(deadline)
            if self.is_parent:
                return  # It has nothing left to do, and the job is waiting.
        await self._wait(lambda: not monitor.living(), deadline - time.monotonic())
        if tree.status is None and tree.pid not in first:
            send_signal([tree.pid], number)
        if self.is_parent and await self._wait(
            lambda: tree.status is not None or tree.processes() == [tree.pid], deadline - time.monotonic()
        ):
            # Its ranks are gone, and torchrun heeds no signal while it waits for the other nodes.
            deadline = min(deadline, time.monotonic() + (0 if restarting else _IDLE_LAUNCHER))
        if await self._wait(lambda: tree.status is not None, deadline - time.monotonic()):
            send_signal(tree.processes(), signal.SIGTERM)
            await self._wait(lambda: not tree.processes(), _STRAGGLERS)

    async def _wait_while_ranks_can_act(self, deadline: float) -> None:
        """A rank's handler cannot run while it waits in a collective, so that would waste the whole grace."""
        monitor, before = self.monitor, None
        while not await self._wait(lambda: not monitor.living(), _BLOCKED_FOR):
            stacks = {each.rank: each.frames for each in await monitor.snapshots() if not each.exited}
            blocked = stacks == before and all(map(activity.is_blocked, stacks.values()))
            if blocked or time.monotonic() > deadline or self._is_impatient():
                self.kill_ranks()
                return
            before = stacks

    def _recipients(self, number: int) -> list[int]:
        """Whom to signal so that the ranks get it once. Most launchers would die of it, or kill them."""
        tree = self.tree
        command = [tree.pid] if tree.status is None else []
        if number in self._launcher.forwards and command:
            return command
        if ranks := [rank.pid for rank in self.monitor.living()]:
            return ranks
        if self.is_parent:
            return [pid for pid in tree.processes() if read_stat(pid)[1:2] == [b"%d" % tree.pid]]
        return command

    async def _wait(self, done: Callable[[], bool], timeout: float) -> bool:
        """False at the timeout, and at a second Ctrl-C."""
        deadline = time.monotonic() + timeout
        while not done():
            if time.monotonic() > deadline or self._is_impatient():
                return False
            await asyncio.sleep(0.01)
        return True

    def _is_impatient(self) -> bool:
        return sum(number == signal.SIGINT for number, _ in self._signals) > 1


def _write(fd: int, text: str) -> None:
    with open(fd, "w") as pipe:
        pipe.write(text)
