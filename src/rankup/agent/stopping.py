"""The one path by which rankup stops a job's processes, whatever the reason."""

from __future__ import annotations

import asyncio
import enum
import signal
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol

from rankup.agent import last_save, notes, secrets
from rankup.agent.proc import read_proc
from rankup.agent.rank_state import RankPhase
from rankup.agent.ranks import MonitoredRank
from rankup.agent.save_wait import SaveWait
from rankup.agent.tasks import Tasks
from rankup.agent.training import TrainingMonitor
from rankup.agent.tree import ProcessTree
from rankup.diagnose import activity
from rankup.host.processes import all_have_signal, send_signal
from rankup.job.saving import SAVE_LIMIT
from rankup.job.snapshots import RankSnapshot
from rankup.job.training import LastSave
from rankup.launchers.launcher import Launcher

# How long a failed rank's exit handlers may take, and what a finished job's helpers get to end in.
EXIT_HANDLERS, _STRAGGLERS = 10.0, 5.0
_IDLE_LAUNCHER = 3.0
# Ranks that stand in a collective this long after a signal cannot act on it.
_BLOCKED_FOR = 1.0
# A launcher signals all its ranks within this time, and is not held up between them.
_VOLLEY = 5.0
# How long ranks get to show their stacks, before their launcher may signal them.
_STACK_TIME = 0.1
# How long a launcher gets to pass a signal on.
_FORWARDING_TIME = 3.0


class StopReason(enum.Enum):
    JOB_ENDS = enum.auto()
    # Another attempt is waiting.
    RESTART = enum.auto()
    # Only the ranks go, so that their launcher starts them again.
    LAUNCHER_RESTARTS = enum.auto()
    # A launcher that stood by, and never got its orders.
    UNUSED = enum.auto()
    # The node's place may be another's by now. Whatever its ranks still wrote would race with that one's.
    REPLACED = enum.auto()


class Ranks(Protocol):
    training: TrainingMonitor

    def ranks(self) -> Sequence[MonitoredRank]: ...
    def living(self) -> Sequence[MonitoredRank]: ...
    async def snapshots(self) -> Sequence[RankSnapshot]: ...


class Stopper:
    """Every wait ends at a deadline or a second Ctrl-C. The clock stands while the processes are held."""

    def __init__(
        self,
        launcher: Launcher,
        tree: ProcessTree,
        ranks: Ranks,
        signals: Sequence[tuple[int, float]],
        tasks: Tasks,
    ) -> None:
        """`signals` gains each signal that tells rankup to end, with its time."""
        self._launcher, self._tree, self._ranks, self._signals = launcher, tree, ranks, signals
        self._is_parent = launcher.ranks_are == "its children"
        self._tasks, self.is_abandoned = tasks, False
        self._held_since: float | None = None
        self._held_for = 0.0
        self.saves = SaveWait(tree.list_processes, ranks.ranks, self._now)
        self._one_wait = asyncio.Lock()
        # Those at fault in the stop that is under way, and how much longer it may wait for saves.
        self._culprits: Collection[int] | None = None
        self._save_time = SAVE_LIMIT
        # Once a stop has waited for the saves, only one that has begun since holds a signal up.
        self._has_waited = False
        # For SIGKILL (True) and for other signals: until when a launcher may send it, and the wait for that.
        self._allowed_until = {True: 0.0, False: 0.0}
        self._launchers_waits: dict[bool, asyncio.Task[None]] = {}

    @property
    def is_held(self) -> bool:
        return self._held_since is not None

    async def stop(self, reason: StopReason, number: int, culprits: Collection[int], save: LastSave) -> int:
        """Let them finish, ask them to end, and kill what is left. Returns how many survive that."""
        self._culprits = culprits
        try:
            self.is_abandoned |= reason is StopReason.REPLACED
            if self.is_abandoned:
                pass
            elif reason in (StopReason.JOB_ENDS, StopReason.RESTART):
                self._ranks.training.keep(save.rescuers)
                if save.by_all and await self._may_run():
                    await last_save.on_signal(
                        self._ranks.training, self._pids, self._launcher.grace, self._wait_for
                    )
                await self._let_finish(culprits)
                await self._rescue(save.rescuers)
                if number == signal.SIGTERM:
                    # It would only set a flag there, for a step that never ends.
                    await self._signal(self._ranks.training.saving_on_sigterm(self._pids()), signal.SIGKILL)
                await self._ask_to_end(number, in_a_hurry=reason is StopReason.RESTART)
                await self._let_saves_finish(by_stacks=False)
            elif reason is StopReason.LAUNCHER_RESTARTS:
                await self._let_saves_finish()
        finally:
            survivors = await self._kill(spare_launcher=reason is StopReason.LAUNCHER_RESTARTS)
            self._culprits, self._save_time = None, SAVE_LIMIT
        return survivors

    async def allows(self, number: int, within: float) -> bool:
        """Whether a launcher may send its ranks this signal. It may once their saves have finished."""
        kills = number == signal.SIGKILL

        async def wait() -> None:
            if not self._has_waited:
                self.saves.ask_for_stacks()
                await asyncio.sleep(_STACK_TIME)
            await self._let_saves_finish(by_stacks=not (kills or self._has_waited))
            self._allowed_until[kills] = max(self._allowed_until[kills], self._now() + _VOLLEY)

        if self._ranks.training.holds_the_launcher(self._pids()):
            await asyncio.sleep(_STACK_TIME)
            return False
        if self._now() < self._allowed_until[kills]:
            return True
        if kills not in self._launchers_waits or self._launchers_waits[kills].done():
            self._launchers_waits[kills] = self._tasks.spawn(wait())
        done, _ = await asyncio.wait([self._launchers_waits[kills]], timeout=within)
        return bool(done)

    def hold(self) -> Coroutine[Any, Any, None]:
        """It counts from the call, so that no signal slips out before the result has been awaited."""
        self._held_since = self._held_since or time.monotonic()
        return self._tree.freeze()

    async def release(self) -> None:
        if self._held_since is not None and not self.is_abandoned:
            self._held_for, self._held_since = self._held_for + time.monotonic() - self._held_since, None
            await self._tree.thaw()

    async def pass_on(self, number: int, at: float) -> None:
        """For a signal that does not end the job."""
        if not await self._tree.all_got(number, at):
            await self._signal(await self._recipients(number), number)

    async def _rescue(self, rescuers: Sequence[int]) -> None:
        training, here = self._ranks.training, {rank.rank for rank in self._ranks.ranks()}
        with self._tasks.guarded():
            ranks = [rank for rank in rescuers if rank in here]
            deadline = self._now() + self._save_time
            await last_save.by_a_survivor(training, ranks, lambda: deadline - self._now(), self._wait_for)
        training.keep(())

    async def _wait_for(self, done: Callable[[], bool], seconds: float) -> bool:
        return await self._wait(done, self._now() + seconds)

    async def _let_finish(self, culprits: Collection[int]) -> None:
        """What a signal would cut short: the clean-up of the rank that raised, and any save."""
        leaving = [rank for rank in self._ranks.living() if rank.rank in culprits]
        deadline = self._now() + EXIT_HANDLERS
        await self._wait(
            lambda: not any(rank.phase is RankPhase.RAISED or rank.is_unwinding for rank in leaving), deadline
        )
        for rank in leaving:
            # As when a `finally` waits in a barrier. No report has this exception, and it is never printed.
            if rank.handling and rank.phase.answers and not rank.is_unwinding:
                text = secrets.scrub(rank.handling["traceback"].rstrip())
                notes.say(f"rank {rank.rank} was handling this exception:\n{text}")
        await self._let_saves_finish()
        self._has_waited = True

    async def _let_saves_finish(self, by_stacks: bool = True) -> None:
        async with self._one_wait:
            began, failed = (
                self._now(),
                [rank.rank for rank in self._ranks.ranks() if rank.state == "dead"],
            )
            deadline = began + self._save_time
            with self._tasks.guarded():
                if not await self._is_over(deadline):
                    await self.saves.finish(
                        self._culprits or failed, lambda: self._is_over(deadline), by_stacks
                    )
            if self._culprits is not None:
                self._save_time -= self._now() - began

    async def _ask_to_end(self, number: int, in_a_hurry: bool) -> None:
        tree = self._tree
        # A second signal may cut short the checkpoint that the first began.
        all_got = any([await tree.all_got(number, at) for caught, at in self._signals if caught == number])
        first = await (self._recipients(number) if all_got else self._signal_between_saves(number))
        deadline = self._now() + self._launcher.grace
        await self._signal(self._pids(), signal.SIGCONT)
        if in_a_hurry and self._ranks.ranks():
            await self._wait_while_ranks_can_act(deadline)
            if self._is_parent:
                return  # It has nothing left to do, and the job is waiting.
            await self._let_saves_finish(by_stacks=False)
            await self._kill(spare_launcher=True)
        await self._wait(lambda: not self._pids(), deadline)
        if tree.status is None and tree.pid not in first:
            await self._signal([tree.pid], number)
        if self._is_parent and await self._wait_for_tree(
            lambda pids: tree.status is not None or pids == [tree.pid], deadline
        ):
            # Its ranks are gone, and torchrun heeds no signal while it waits for the other nodes.
            deadline = min(deadline, self._now() + (0 if in_a_hurry else _IDLE_LAUNCHER))
        if await self._wait(lambda: tree.status is not None, deadline):
            await self._let_saves_finish(by_stacks=False)
            await self._signal(await tree.processes(), signal.SIGTERM)
            await self._wait_for_tree(lambda pids: not pids, self._now() + _STRAGGLERS)

    async def _signal_between_saves(self, number: int) -> list[int]:
        """The ranks are stopped from the last look until they have the signal, so no save begins between."""
        while True:
            await self._let_saves_finish(by_stacks=False)
            await self._signal(self._pids(), signal.SIGSTOP)
            if await self._is_over(self._now() + self._save_time) or not await self.saves.are_writing():
                break
            await self._signal(self._pids(), signal.SIGCONT)
        recipients, deadline = await self._recipients(number), self._now() + _FORWARDING_TIME
        await self._signal(recipients, number)
        while not await self._is_over(deadline):
            if await read_proc(partial(all_have_signal, self._pids(), number)):
                break
            await asyncio.sleep(0.01)
        return recipients

    async def _signal(self, pids: Sequence[int], number: int) -> None:
        if await self._may_run():
            send_signal(pids, number)

    async def _kill(self, spare_launcher: bool) -> int:
        if not await self._may_run():
            await self._tree.freeze()
            # Children first: the kernel continues a stopped process group whose parent has died.
            send_signal(reversed(await self._tree.processes()), signal.SIGKILL)
        send_signal(self._pids(), signal.SIGKILL)
        return 0 if spare_launcher else await self._tree.kill_all()

    async def _wait_while_ranks_can_act(self, deadline: float) -> None:
        """A rank's handler cannot run while it waits in a collective, so that would waste the whole grace."""
        # Those that have long been waiting need not show it twice.
        before = {
            rank.rank: rank.last_stack
            for rank in self._ranks.living()
            if rank.heartbeats.longest_wait > _BLOCKED_FOR
        }
        pause = _STACK_TIME if before else _BLOCKED_FOR
        while not await self._wait(lambda: not self._pids(), self._now() + pause):
            stacks = {each.rank: each.frames for each in await self._ranks.snapshots() if not each.exited}
            are_blocked = stacks == before and all(map(activity.is_blocked, stacks.values()))
            if are_blocked or await self._is_over(deadline):
                return
            before, pause = stacks, _BLOCKED_FOR

    async def _recipients(self, number: int) -> list[int]:
        """Whom to signal so that the ranks get it once. Most launchers would die of it, or kill them."""
        command = [self._tree.pid] if self._tree.status is None else []
        if number in self._launcher.forwards and command:
            return command
        return self._pids() or (await self._tree.children() if self._is_parent else command)

    def _pids(self) -> list[int]:
        return [rank.pid for rank in self._ranks.living()]

    async def _wait(self, done: Callable[[], bool], deadline: float) -> bool:
        while not done():
            if await self._is_over(deadline):
                return False
            await asyncio.sleep(0.01)
        return True

    async def _wait_for_tree(self, done: Callable[[list[int]], bool], deadline: float) -> bool:
        while not done(await self._tree.processes()):
            if await self._is_over(deadline):
                return False
            await asyncio.sleep(0.01)
        return True

    async def _is_over(self, deadline: float) -> bool:
        return not await self._may_run() or self._is_interrupted() or self._now() > deadline

    async def _may_run(self) -> bool:
        """Whether the processes may run again. While they are held that is not known, so this waits."""
        while self.is_held and not (self.is_abandoned or self._is_interrupted()):
            await asyncio.sleep(0.01)
        return not (self.is_held or self.is_abandoned)

    def _is_interrupted(self) -> bool:
        return sum(number == signal.SIGINT for number, _ in self._signals) > 1

    def _now(self) -> float:
        return (self._held_since or time.monotonic()) - self._held_for
