"""The ranks on this node: answers their calls, and turns what happens to them into events."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, replace

from rankup.agent import environment, secrets
from rankup.agent.directory import Logs
from rankup.agent.node_heartbeats import NodeHeartbeats
from rankup.agent.output import Output
from rankup.agent.proc import read_proc
from rankup.agent.profiles import Profiler
from rankup.agent.rank_failures import FailureReporter, ends_the_command
from rankup.agent.rank_server import Caller, RankServer
from rankup.agent.rank_state import RankEvent, RankPhase
from rankup.agent.ranks import MonitoredRank, Standing
from rankup.agent.roster import Roster
from rankup.agent.tasks import Tasks
from rankup.agent.training import TrainingMonitor
from rankup.inprocess import protocol
from rankup.job.events import BlindSpot, CollectProfiles, CommandEnded, Failed, LauncherRestarted, NodeEvent
from rankup.job.failures import Excerpt, ProcessFailure
from rankup.job.profiles import RankProfile
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node

# Gives the changes to a rank's environment, once it has shown its own settings. None unsets a variable.
Reconsider = Callable[[protocol.Reconsider], Awaitable[Mapping[str, str | None]]]
# Whether ranks may get this signal now. It answers within so many seconds.
AllowsSignal = Callable[[int, float], Awaitable[bool]]
# A rank that has raised is kept alive this long at most. Its peers then wait instead of failing too,
# and can be asked where they are.
_HOLD = 5.0
_ANSWER_TIME = 1.0
# A server whose worker still takes steps this long after giving up a request has got over that.
_GOT_OVER = 15.0


@dataclass(frozen=True)
class Launch:
    """`ranks_are` is the launcher's word on where the ranks are, seen from the command, which is `pid`."""

    node: Node
    pid: int
    ranks_are: str

    def started(self, pid: int, parent: int) -> bool:
        return self.pid == {"its children": parent, "itself": pid}.get(self.ranks_are)


class RankMonitor:
    """It listens from the moment that it is made. Until `start`, all calls but blind spots wait."""

    def __init__(
        self,
        logs: Logs,
        output: Output,
        emit: Callable[[NodeEvent], None],
        on_error: Callable[[Exception], object],
        reconsider: Reconsider | None = None,
        allows_signal: AllowsSignal | None = None,
        for_rays_workers: Callable[[], Mapping[str, str]] = dict,
        listener: socket.socket | None = None,
    ) -> None:
        self._for_rays_workers = for_rays_workers
        self._logs, self._output, self._emit = logs, output, emit
        self._reconsider, self._allows_signal, self._on_error = reconsider, allows_signal, on_error
        # By pid.
        self._processes: dict[int, MonitoredRank] = {}
        self.roster = Roster()
        # Those whose output has a log of its own, and those whose errors were on their way to the user,
        # and not to a program that may read them.
        self._tapped: set[MonitoredRank] = set()
        self._heard_by_user: set[MonitoredRank] = set()
        self._blind_spots: set[str] = set()
        # When a rank last failed, and when the launcher last started its ranks anew.
        self._failed_at = self._relaunched_at = 0.0
        self._engine_died = False
        self._started, self._ending, self._given_up = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._heartbeats = NodeHeartbeats(self.roster.all, output.bytes_passed, self._tell)
        self._profiler, self._tasks = Profiler(), Tasks(on_error)
        self.training = TrainingMonitor(emit, self._has_lost_a_rank)
        self._server = RankServer(self._on_call, on_error, listener)
        self.address = self._server.address

    @property
    def blind_spots(self) -> Collection[str]:
        """The keys of what this node's processes have said that rankup cannot see or do."""
        return self._blind_spots

    @property
    def has_failed(self) -> bool:
        """Whether a rank or a server's engine has."""
        return self._has_failure or self._engine_died

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    def start(self, launch: Launch) -> None:
        self._launch, self._host = launch, launch.node.hostname
        self._failures = FailureReporter(self._logs, self._output, self._host, self._tell_failure)
        self._started.set()

    def expect_end(self) -> None:
        """From now on nothing is news."""
        self._ending.set()

    def give_up(self) -> None:
        """From now on every process prints its own traceback, and none is kept waiting."""
        self._given_up.set()
        self.training.give_up()

    def close(self) -> None:
        self._server.close()
        self._tasks.cancel()

    def ranks(self) -> list[MonitoredRank]:
        """Those that are rankup's to signal and to stop."""
        return [rank for rank in self.roster.all() if not rank.hello["owner"]]

    def living(self) -> list[MonitoredRank]:
        return [rank for rank in self.ranks() if not rank.phase.has_exited]

    def last_seen(self) -> tuple[RankSnapshot, ...]:
        return tuple(rank.last_seen(self._host) for rank in self.roster.all())

    def beat(self, patience: float) -> None:
        """`patience` is how long the job may stand still before anything is done about it."""
        for rank in self.roster.all():
            if not rank.phase.has_exited and (rank.unanswered_since or rank.state == "stopped"):
                self._tasks.spawn(rank.read_kernel_state())
            if (
                rank.gave_up_at
                and rank.heartbeats.has_moved
                and time.monotonic() - rank.gave_up_at > _GOT_OVER
            ):
                self._failures.forget(rank)
                rank.gave_up_at = None
                self._note_relaunch()
        self._failures.oom_kills.read()
        self._heartbeats.ask(0.0 if self._has_failure else patience)

    async def snapshots(self) -> tuple[RankSnapshot, ...]:
        deadline = time.monotonic() + _ANSWER_TIME
        taken = await asyncio.gather(
            *(rank.snapshot(self._host, deadline, self.address) for rank in self.roster.all())
        )
        if not self.is_ending:
            unwinding = [(rank, rank.handling) for rank in self.ranks() if rank.is_unwinding]
            await asyncio.gather(
                *(self._failures.unwinding(rank, error) for rank, error in unwinding if error)
            )
        # The coordinator must hear of any progress first, or it would take a moving job for a deadlocked one.
        self._heartbeats.send()
        return tuple(taken)

    async def profiles(self, order: CollectProfiles) -> tuple[RankProfile, ...]:
        return await self._profiler.collect(self.living(), order)

    async def nccl_excerpts(self, alive: Collection[int]) -> tuple[Excerpt, ...]:
        """Of every process with a warning that the job has not got past. `alive` are the job's pids."""
        ranks = {rank.pid: rank for rank in self.roster.all()}
        # What a process said before it ended is history, once all ranks have got on since.
        history = max(
            min((rank.heartbeats.healthy_at for rank in ranks.values()), default=0.0), self._relaunched_at
        )

        def read() -> tuple[Excerpt, ...]:
            found = []
            for pid in self._logs.nccl.pids():
                rank = ranks.get(pid)
                since = rank.heartbeats.healthy_at if rank else 0.0 if pid in alive else history
                for each in self._logs.nccl.excerpts_of(pid, since):
                    found.append(replace(each, host=self._host, rank=rank.rank if rank else None))
            return tuple(found)

        return await asyncio.to_thread(read)

    async def command_ended(self, status: int) -> None:
        try:
            if status and not self.is_ending:
                for rank in self.ranks():
                    # The command has failed, so one that died before init_process_group was no mere helper.
                    if rank.state == "dead":
                        rank.confirm()
                        await self._failures.ended(rank)
                is_a_rank = self._launch.ranks_are == "itself"
                await self._failures.command_exited(
                    self._launch.node.first_rank if is_a_rank else None, status
                )
        finally:
            self._tell(CommandEnded())

    @property
    def _has_failure(self) -> bool:
        return self._failed_at > self._relaunched_at

    def _has_lost_a_rank(self) -> bool:
        return self._has_failure or self.is_ending or any(rank.state == "dead" for rank in self.ranks())

    def _tell(self, event: NodeEvent) -> None:
        if not self.is_ending:
            self._emit(event)

    def _tell_failure(self, failure: ProcessFailure) -> None:
        if not self.is_ending:
            self._failed_at = time.monotonic()
            self._logs.note_exit(failure.log_line)
            self._emit(Failed(failure))

    async def _on_call(self, caller: Caller, call: protocol.Call) -> None:
        if call["kind"] == "blind spot":
            self._on_blind_spot(call["key"], call["text"])
            return
        if call["kind"] == "secret set":
            secrets.learn([(call["name"], call["value"])])
            return
        await self._started.wait()
        rank = self._processes.get(caller.pid)
        if call["kind"] == "connect":
            await self._follow(caller)
        elif call["kind"] == "hello" and rank:
            await self._on_hello(caller, rank, call)
        elif call["kind"] == "reconsider":
            await self._on_reconsider(caller, rank, call)
        elif call["kind"] == "raised" and rank:
            caller.reply(protocol.Reply(shown=await self._on_raised(rank, call)))
        elif call["kind"] == "caught" and rank:
            rank.gave_up_at = rank.gave_up_at or time.monotonic()
            await self._failures.unwinding(rank, call)
        elif call["kind"] == "engine died":
            self._engine_died = True
        elif call["kind"] == "goodbye" and rank:
            await self._on_goodbye(rank, call)
        elif call["kind"] == "function returned" and rank:
            rank.observe(RankEvent.RETURNED)
        elif call["kind"] == "signal taken" and rank:
            rank.note_signal_taken()
        elif call["kind"] == "signalling":
            await self._on_signalling(caller, call)
        elif call["kind"] == "drives ray":
            caller.reply(protocol.Reply(env=dict(self._for_rays_workers())))
        elif call["kind"] == "arriving":
            secrets.learn(call["secrets"])
            caller.reply(protocol.Reply(env=dict(environment.nccl_log(self._logs))))
        elif call["kind"] == "reaped":
            await self._on_reaped(call)
        elif call["kind"] == "launcher raised":
            caller.reply(protocol.Reply(shown=await self._on_launcher_raised(call)))
        else:
            await self.training.on_call(caller, call)

    async def _follow(self, caller: Caller) -> None:
        rank = MonitoredRank(caller.pid, caller.connection, os.fdopen(caller.fds.pop(0), "rb"))
        self._processes[rank.pid] = rank
        # A wrapper script may have given it more than rankup has.
        secrets.learn(*await read_proc(lambda: secrets.of_process(rank.pid)))
        caller.reply(protocol.Reply())
        while True:
            try:
                if not (answer := await caller.next_answer()):
                    break
                await self._on_answer(rank, answer)
            except Exception as error:  # its end must still be seen
                self._on_error(error)
        rank.note_disconnection()
        self._profiler.on_answer(rank, None)
        if rank.phase is RankPhase.DETACHED:
            self.roster.remove(rank)
        elif not self.is_ending:
            await self._failures.ended(rank)

    async def _on_answer(self, rank: MonitoredRank, answer: protocol.Answer) -> None:
        if answer["kind"] == "profiled":
            self._profiler.on_answer(rank, answer["profile"])
            return
        rank.take_answer(answer)
        if answer["kind"] == "fault":
            self._on_error(RuntimeError(f"in a rank:\n{answer['traceback']}"))
            self._on_blind_spot("fault", f"rankup cannot read a rank's progress: {answer['error']}.")
        elif answer["kind"] == "progress":
            heartbeat, details = answer["heartbeat"], answer["details"]
            self._heartbeats.take(rank, heartbeat)
            for backend, reason in (details or heartbeat).get("unreadable", {}).items():
                text = f"The Flight Recorder of {backend} cannot be read: {reason}."
                self._on_blind_spot(
                    f"recorder of {backend}", f"{text} Its hangs are judged from stacks alone."
                )
            if details is None:
                self._heartbeats.follow_up(rank)
            else:
                await rank.take_details(details)

    async def _on_hello(self, caller: Caller, rank: MonitoredRank, hello: protocol.Hello) -> None:
        self.roster.remove(rank)
        rank.introduce(hello, self._launch.started(rank.pid, hello["parent"]))
        if self.roster.add(rank):
            self._note_relaunch()
        self._heartbeats.note_progress()
        if hello["by_mpi"] or rank.standing is Standing.LAUNCHERS_OWN:
            self._heard_by_user.add(rank)
        # Without streams it has connected again, after the job closed its descriptor.
        taps = await asyncio.to_thread(self._tap, rank, caller.fds) if caller.fds else []
        caller.reply(protocol.Reply(), taps)

    def _tap(self, rank: MonitoredRank, streams: list[int]) -> list[int]:
        """The replacements for its standard output and error, if it is to have any."""
        through_rankup = list(map(self._output.is_tapped, streams))
        if rank.hello["owner"]:
            return []  # Its owner has its output, and its traceback.
        if through_rankup[1]:
            self._heard_by_user.add(rank)
        # The output of a mere helper in a wrapper script may be data on its way to another program.
        if rank in self._tapped or (rank.standing is Standing.UNCONFIRMED and not all(through_rankup)):
            return []
        self._tapped.add(rank)
        return [fd for fd, _ in self._output.tap(streams, self._logs.of_rank(rank.rank, rank.world))]

    def _note_relaunch(self) -> None:
        if self._has_failure:
            self._tell(LauncherRestarted())
        self._relaunched_at = time.monotonic()

    async def _on_reconsider(
        self, caller: Caller, rank: MonitoredRank | None, call: protocol.Reconsider
    ) -> None:
        if not self._reconsider:
            return
        if rank:
            rank.observe(RankEvent.ASKED)
        changes = asyncio.ensure_future(self._reconsider(call))
        try:
            await _first_of(changes, caller.hung_up(), self._ending.wait(), self._given_up.wait())
            if not changes.cancelled():
                caller.reply(protocol.Reply(env=dict(changes.result())))
        finally:
            if rank:
                rank.observe(RankEvent.ANSWERED)
                self._heartbeats.note_progress()

    async def _on_raised(self, rank: MonitoredRank, call: protocol.Raised) -> bool:
        """Returns whether rankup's report takes the place of its traceback."""
        if rank.standing is Standing.UNCONFIRMED:
            return False
        await self._take_last_details(rank, call["details"])
        rank.observe(RankEvent.RAISED)
        if self._given_up.is_set():
            return False
        await self._failures.raised(rank, call)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ending.wait(), _HOLD if ends_the_command(rank) else _ANSWER_TIME / 2)
        return rank in self._heard_by_user

    async def _on_goodbye(self, rank: MonitoredRank, call: protocol.Goodbye) -> None:
        if not rank.phase.has_raised:
            await self._take_last_details(rank, call["details"])
        rank.observe(RankEvent.GOODBYE)
        self._heartbeats.note_progress()
        await asyncio.to_thread(self._output.drain, 1.0)

    async def _take_last_details(self, rank: MonitoredRank, details: protocol.Details) -> None:
        try:
            await rank.take_details(details, is_last=True)
        except Exception as error:  # how it ended matters more
            self._on_error(error)

    async def _on_signalling(self, caller: Caller, call: protocol.Signalling) -> None:
        ends_a_rank = self._ends_a_rank(caller.pid, call["target"])
        if (
            self._allows_signal
            and ends_a_rank
            and not await self._allows_signal(call["number"], _ANSWER_TIME)
        ):
            caller.reply(protocol.Reply(wait=True))
        elif (target := self._processes.get(call["target"])) and target.pid != caller.pid:
            target.note_signal_from_the_job(call["number"])

    def _ends_a_rank(self, sender: int, target: int) -> bool:
        """Whether a signal is a launcher's. Under Lightning, rank 0 is the launcher."""
        pids = [rank.pid for rank in self.living()]
        if sender in pids and not any(rank.state == "dead" for rank in self.ranks()):
            return False
        with contextlib.suppress(OSError):
            return target in pids or target in map(os.getpgid, pids)
        return True

    async def _on_reaped(self, call: protocol.Reaped) -> None:
        rank = self._processes.get(call["pid"])
        if rank and rank.rank >= 0 and (call["local_rank"] is not None or rank.hello["joined"]):
            rank.note_exit(call["status"])
            rank.confirm()
            if not self.is_ending:
                await self._failures.ended(rank)
        elif call["local_rank"] is not None and not self.is_ending:
            number = self._launch.node.first_rank + call["local_rank"]
            await self._failures.unwatched_rank_exited(number, call["pid"], call["status"])

    async def _on_launcher_raised(self, call: protocol.LauncherRaised) -> bool:
        if self._given_up.is_set() or not (self._has_failure or self.is_ending):
            return False
        await asyncio.to_thread(self._logs.log("command").write, call["traceback"].encode(errors="replace"))
        return True

    def _on_blind_spot(self, key: str, text: str) -> None:
        if key not in self._blind_spots:
            self._blind_spots.add(key)
            self._tell(BlindSpot(text))


async def _first_of(*waits: Awaitable[object]) -> None:
    """The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
