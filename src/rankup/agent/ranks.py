"""One rank, as its agent knows it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import BinaryIO

from rankup.agent import rank_state, stacks
from rankup.agent.heartbeats import Heartbeats
from rankup.agent.proc import read_proc
from rankup.agent.rank_details import read_details
from rankup.agent.rank_state import RankEvent, RankPhase
from rankup.diagnose import activity, serving
from rankup.host.pidfd import Pidfd
from rankup.host.processes import read_stat
from rankup.ingest.flight import Record
from rankup.inprocess import channel, protocol
from rankup.job.snapshots import ANY_BACKEND, RankSnapshot, RankState, Stance, kind_of
from rankup.job.stacks import Frame

_PF_EXITING = 0x4
_STAT_FLAGS, _STAT_EXIT_CODE = 6, 49
# faulthandler reads other threads' frames without a lock. That is safe only once they stand still.
_SURELY_HELD = 1.5
# A rank that has left a question unanswered for this long is no longer where it last said.
_UNRESPONSIVE = 1.0
_NOBODY = protocol.Hello(
    kind="hello",
    rank=-1,
    world_size=0,
    world=protocol.MAIN_WORLD,
    owner="",
    joined=False,
    by_mpi=False,
    parent=0,
    thread=0,
    restartable=False,
)


class Standing(Enum):
    """How sure it is that a process is a rank, and no helper that has inherited a rank's variables."""

    UNCONFIRMED = auto()
    # It has joined a group, or its launcher has treated it as a rank.
    CONFIRMED = auto()
    # It is the launcher's child or the command itself, so the command ends when it fails.
    LAUNCHERS_OWN = auto()


class _StackSignal(Enum):
    """Whose handler the signal that asks for a stack has."""

    UNKNOWN = auto()
    OURS = auto()
    # For good: an answer that says otherwise was sent before.
    TAKEN = auto()


@dataclass(frozen=True)
class _Details:
    frames: tuple[Frame, ...]
    record: Record
    # The training thread, and the age of its oldest unfinished collective in seconds.
    thread: int = 0
    pending_for: float = 0.0
    timeout_in: float | None = None
    taken_at: float = 0.0
    is_last: bool = False


class MonitoredRank:
    def __init__(self, pid: int, connection: socket.socket, dump: BinaryIO) -> None:
        """`dump` is where its faulthandler writes."""
        self.pid, self._connection, self._dump = pid, connection, dump
        self.phase, self.standing, self.hello = RankPhase.CONNECTED, Standing.UNCONFIRMED, _NOBODY
        # None while it runs, and if it was reaped before its status could be read.
        self.status: int | None = None
        self.heartbeats, self._pidfd = Heartbeats(), Pidfd(pid)
        self.unanswered_since: float | None = None
        # As of its last snapshot.
        self.handling: protocol.Handling | None = None
        # When it gave up a request for an exception, unless its server has got over that.
        self.gave_up_at: float | None = None
        self._has_awaited = self._is_dismissed = False
        self._last_answer: protocol.Answer | None = None
        self._details = _Details((), Record())
        self._details_arrived = asyncio.Event()
        self._watching_thread, self._signal = 0, _StackSignal.UNKNOWN
        # The kernel's letter for it, when it last failed to answer.
        self._kernel_state = b""

    @property
    def rank(self) -> int:
        return self.hello["rank"]

    @property
    def world(self) -> str:
        return self.hello["world"]

    @property
    def is_an_engines(self) -> bool:
        return kind_of(self.world) in protocol.ENGINES

    @property
    def has_served(self) -> bool:
        """A script may also wait for a queue before it begins to train."""
        return self._has_awaited and not self.heartbeats.trains

    @property
    def stance(self) -> Stance:
        """As of its last heartbeat. One that has got on since the heartbeat before is at work."""
        beats = self.heartbeats
        if self.state != "running" or self.is_overdue or (beats.has_moved and not beats.rests):
            return "works"
        return self._stance()

    @property
    def state(self) -> RankState:
        if self.phase is RankPhase.FINISHED:
            return "finished"
        if self.phase.has_raised or self.phase.has_exited:
            return "dead"
        if self._kernel_state in (b"T", b"t"):
            return "stopped"
        return "exiting" if self.phase is RankPhase.EXITING else "running"

    @property
    def is_overdue(self) -> bool:
        return self._unanswered_for() >= _UNRESPONSIVE

    @property
    def last_stack(self) -> tuple[Frame, ...]:
        """That of its last snapshot, or only the innermost frames if it has moved since."""
        has_moved = self.heartbeats.at_one_line_for(self._details.taken_at) < 0 or not self._details.taken_at
        return self.heartbeats.frames if has_moved else self._details.frames

    @property
    def is_unwinding(self) -> bool:
        """Whether an exception has made it leave its group, and has not reached the top of its stack yet."""
        left = bool(self.handling and self.handling["left_its_group"])
        return left and self.hello["joined"] and self.phase.answers

    def observe(self, event: RankEvent) -> None:
        """The one place where its phase changes."""
        if event in (RankEvent.EXITED_BADLY, RankEvent.GONE) and self._was_let_go():
            event = RankEvent.EXITED_WELL
        self.phase = rank_state.after(self.phase, event)
        if event is RankEvent.ANSWERED:
            self.heartbeats.start_clock(time.monotonic())
        if not self.phase.answers:
            self._details_arrived.set()

    def introduce(self, hello: protocol.Hello, is_the_launchers: bool) -> None:
        self.hello = hello
        if is_the_launchers:
            self.standing = Standing.LAUNCHERS_OWN
        elif hello["joined"]:
            self.confirm()
        self.heartbeats.start_clock(time.monotonic())
        self.observe(RankEvent.HELLO)

    def confirm(self) -> None:
        if self.standing is Standing.UNCONFIRMED:
            self.standing = Standing.CONFIRMED

    def note_signal_from_the_job(self, number: int) -> None:
        """A server kills its workers after a timeout, and a rank ends its engine. Neither is a failure."""
        self._is_dismissed |= bool(self.hello["owner"]) or (number == signal.SIGKILL and self.is_an_engines)

    def take_heartbeat(self, heartbeat: protocol.Heartbeat) -> tuple[bool, bool]:
        """Returns whether it has made progress, and whether its code has moved."""
        collectives, code = self.heartbeats.take(heartbeat, time.monotonic())
        if self._stance() == "awaits":
            self._has_awaited = True
            return collectives, False
        # Nothing counts an engine's work while it loads and compiles its model.
        return collectives or (code and self.is_an_engines and not activity.is_blocked(self.last_stack)), code

    def note_signal_taken(self) -> None:
        self._signal = _StackSignal.TAKEN

    def note_exit(self, status: int) -> None:
        self.status = status
        self.observe(RankEvent.EXITED_BADLY if status else RankEvent.EXITED_WELL)

    def note_disconnection(self) -> None:
        """The kernel closes a process's sockets just before its parent can reap it and take the status."""
        # So this one small read is made on the loop: a thread would often come too late.
        stat, reaped = read_stat(self.pid), self._pidfd.last_status()
        if self.status is None and reaped is not None:
            self.note_exit(reaped)
        elif self.status is not None or not stat:
            self.observe(RankEvent.GONE)
        elif len(stat) > _STAT_EXIT_CODE and int(stat[_STAT_FLAGS]) & _PF_EXITING:
            try:
                self.note_exit(os.waitstatus_to_exitcode(int(stat[_STAT_EXIT_CODE])))
            except ValueError:
                self.observe(RankEvent.GONE)
        else:
            self.observe(RankEvent.DETACHED)

    def send(self, question: protocol.Question) -> bool:
        """Never waits. Returns whether it was sent."""
        try:
            channel.send(self._connection, question, flags=socket.MSG_DONTWAIT)
        except OSError:
            return False
        return True

    def ask(self, question: protocol.AskHeartbeat | protocol.AskSnapshot) -> None:
        """Heartbeats do not pile up for a rank that does not answer them."""
        if self.phase.answers and not (question["kind"] == "heartbeat" and self.unanswered_since):
            self.unanswered_since = self.unanswered_since or time.monotonic()
            self.send(question)

    def take_answer(self, answer: protocol.Watching | protocol.Progress | protocol.Fault) -> None:
        self._last_answer, self.unanswered_since, self._kernel_state = answer, None, b""
        if answer["kind"] == "watching":
            self._watching_thread = answer["thread"]
        elif answer["kind"] == "progress" and self._signal is not _StackSignal.TAKEN:
            self._signal = _StackSignal.OURS if answer["signal_is_ours"] else _StackSignal.UNKNOWN

    async def take_details(self, details: protocol.Details, *, is_last: bool = False) -> None:
        """Those of its end come on another connection, and may overtake an earlier snapshot."""
        frames, record = await asyncio.to_thread(read_details, details, self.hello["world_size"])
        if self._details.is_last and not is_last:
            return
        since = record.pending_since
        pending_for = (details.get("time_ns", since) - since) / 1e9 if since else 0.0
        thread = details.get("thread", self._details.thread)
        due = record.times_out_at
        timeout_in = (due - details["time_ns"]) / 1e9 if due and "time_ns" in details else None
        if allowed := details.get("connect_timeout"):
            timeout_in = allowed - self.heartbeats.still_for
        self._details = _Details(frames, record, thread, pending_for, timeout_in, time.monotonic(), is_last)
        self.handling = details.get("handling")
        if not since:
            self.heartbeats.forget_waits()
        self._details_arrived.set()

    async def read_kernel_state(self) -> None:
        """Only the kernel can say that a process is stopped."""
        stat = await read_proc(lambda: read_stat(self.pid))
        self._kernel_state = stat[0] if stat else b""

    def last_seen(self, host: str) -> RankSnapshot:
        """From its last heartbeat, without asking it."""
        return RankSnapshot(
            self.rank,
            host,
            self.state,
            self.hello["world_size"],
            frames=self.heartbeats.frames if self.state in ("running", "stopped") else (),
            answered=not self.is_overdue,
            waited=self.heartbeats.longest_wait,
            restartable=self.hello["restartable"],
            world=self.world,
            owner=self.hello["owner"],
            stance=self.stance,
        )

    async def snapshot(self, host: str, deadline: float, agent_address: str) -> RankSnapshot:
        """A rank that gives no answer is read from outside."""
        self._details_arrived.clear()
        self.ask(protocol.AskSnapshot(kind="snapshot"))
        await self.read_kernel_state()
        if self.state == "running":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._details_arrived.wait(), deadline - time.monotonic())
            await self.read_kernel_state()
        state, frames, record = self.state, self._details.frames, self._details.record
        answered = state not in ("running", "stopped") or self._details_arrived.is_set()
        worker_frames: tuple[Frame, ...] = ()
        if not answered:
            frames = await asyncio.to_thread(self._frames_from_outside, state)
            faulty = self._last_answer and self._last_answer["kind"] == "fault"
            record = Record(unrecorded=(ANY_BACKEND,) if faulty else ())
        elif state == "dead":
            frames = await read_proc(self._crash_frames) or frames
        if state == "running" and activity.waits_for_loader(frames):
            worker_frames = await asyncio.to_thread(stacks.of_busy_worker, self.pid, agent_address)
        return RankSnapshot(
            self.rank,
            host,
            state,
            self.hello["world_size"],
            joined=self.hello["joined"],
            frames=frames,
            worker_frames=worker_frames,
            collectives=record.collectives,
            groups=record.groups,
            unrecorded=record.unrecorded,
            answered=answered,
            waited=max(self._details.pending_for, self.heartbeats.still_for),
            timeout_in=self._timeout_in() if answered and state == "running" else None,
            restartable=self.hello["restartable"],
            world=self.world,
            owner=self.hello["owner"],
            stance=self.stance,
        )

    def crash_stack(self) -> str:
        """What faulthandler wrote if the process crashed, as a traceback."""
        frames = self._crash_frames()
        lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in frames]
        return f"Stack (most recent call last):\n{''.join(lines)}" if lines else ""

    @property
    def _training_thread(self) -> int:
        return self._details.thread or self.hello["thread"]

    def _stance(self) -> Stance:
        beats, details = self.heartbeats, self._details
        if beats.rests:
            return "awaits"
        pending = [each for each in details.record.collectives if each.pending] if beats.pending else []
        is_current = time.monotonic() - details.taken_at <= beats.still_for + _UNRESPONSIVE
        return serving.stance(self.last_stack, pending if is_current else (), beats.trains)

    def _timeout_in(self) -> float | None:
        """The answer to a request that it has given up has been overdue ever since."""
        return self._details.timeout_in if self.gave_up_at is None else self.gave_up_at - time.monotonic()

    def _was_let_go(self) -> bool:
        if self.hello["owner"] == "ray" and not self.phase.has_raised:
            # Ray ends every worker by force: from inside with 1, or with SIGTERM and then SIGKILL.
            had_no_work = self.phase is RankPhase.RETURNED or (
                self._stance() == "awaits" and not self.is_an_engines
            )
            return had_no_work or self.status in (1, -signal.SIGTERM) or self._is_dismissed
        return self._is_dismissed

    def _unanswered_for(self) -> float:
        return time.monotonic() - self.unanswered_since if self.unanswered_since else 0.0

    def _crash_frames(self) -> tuple[Frame, ...]:
        _, found, dump = stacks.read_dump(self._dump.fileno()).rpartition("Fatal Python error")
        return stacks.read_frames(dump, self._training_thread) if found else ()

    def _frames_from_outside(self, state: RankState) -> tuple[Frame, ...]:
        if frames := stacks.with_py_spy(self.pid):
            return frames
        if state == "running" and self._unanswered_for() > _SURELY_HELD and self._signal is _StackSignal.OURS:
            return stacks.with_faulthandler(
                self.pid, self._watching_thread, self._training_thread, self._dump.fileno()
            )
        return ()
