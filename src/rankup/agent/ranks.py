"""One rank, as its agent knows it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from rankup import records
from rankup.agent import stacks
from rankup.agent.heartbeats import Heartbeats
from rankup.diagnose import activity
from rankup.host.processes import read_stat
from rankup.ingest.flight import Record, label, read_record
from rankup.inprocess import line
from rankup.job.collectives import DEFAULT_GROUP, Collective, Group
from rankup.job.stacks import Frame, hidden_in, users_frame
from rankup.job.state import ANY_BACKEND, RankSnapshot, RankState

_PF_EXITING = 0x4
_STAT_FLAGS, _STAT_EXIT_CODE = 6, 49
# faulthandler reads other threads' frames without a lock. That is safe only once they stand still.
_SURELY_HELD = 1.5


@dataclass(eq=False)
class MonitoredRank:
    pid: int
    connection: socket.socket
    # Where faulthandler writes.
    dump: BinaryIO
    # -1 until it has said hello.
    rank: int = -1
    world_size: int = 0
    joined: bool = False
    parent: int = 0
    thread: int = 0
    answering_thread: int = 0
    restartable: bool = False
    tapped: bool = False
    # Whether its errors were on their way to the user, and not to a program that may read them.
    speaks_to_user: bool = False
    # Whether the signal that asks for its stack was still rankup's at its last answer, and ever taken.
    signal_is_ours: bool = False
    signal_taken: bool = False
    # Whether its launcher has treated it as a rank.
    vouched_for: bool = False

    heartbeats: Heartbeats = field(default_factory=Heartbeats)
    frames: tuple[Frame, ...] = ()
    record: Record = field(default_factory=Record)
    # The age of its oldest unfinished collective at the last snapshot, in seconds.
    pending_for: float = 0.0
    unanswered_since: float | None = None
    snapshot_arrived: asyncio.Event = field(default_factory=asyncio.Event)

    raised: bool = False
    said_goodbye: bool = False
    # Its function has returned, but other threads of the job keep it running.
    returned: bool = False
    # Its last answer was that rankup's own code in it had failed.
    faulty: bool = False
    ended: bool = False
    # None while it runs, and if it was reaped before its status could be read.
    status: int | None = None
    reported: bool = False

    @property
    def state(self) -> RankState:
        if (
            self.raised
            or self.status
            or (self.ended and self.status is None and not (self.said_goodbye or self.returned))
        ):
            return "dead"
        if self.ended:
            return "finished"
        if read_stat(self.pid)[:1] in ([b"T"], [b"t"]):
            return "stopped"
        return "exiting" if self.said_goodbye else "running"

    def ask(self, kind: str, **details: object) -> None:
        """Never waits, and never piles requests up for a rank that does not read them."""
        if self.ended or self.raised or self.said_goodbye or (kind == "heartbeat" and self.unanswered_since):
            return
        self.unanswered_since = self.unanswered_since or time.monotonic()
        with contextlib.suppress(OSError):
            line.send(self.connection, {"kind": kind, **details}, flags=socket.MSG_DONTWAIT)

    def take_details(self, message: dict[str, Any]) -> None:
        self.frames, self.record = read_details(message, self.world_size)
        self.thread = message.get("thread", self.thread)
        since = self.record.pending_since
        self.pending_for = (message.get("time_ns", since) - since) / 1e9 if since else 0.0
        if not since:
            self.heartbeats.forget_waits()

    async def snapshot(self, host: str, deadline: float, monitor_address: str) -> RankSnapshot:
        """A rank that gives no answer is read from outside."""
        self.snapshot_arrived.clear()
        self.ask("snapshot")
        if self.state == "running":
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.snapshot_arrived.wait(), deadline - time.monotonic())
        state, frames, record = self.state, self.frames, self.record
        answered = state not in ("running", "stopped") or self.snapshot_arrived.is_set()
        worker_frames: tuple[Frame, ...] = ()
        if not answered:
            frames = await asyncio.to_thread(self._frames_from_outside, state)
            record = Record(unrecorded=(ANY_BACKEND,) if self.faulty else ())
        elif state == "dead":
            frames = self._crash_frames() or frames
        if state == "running" and activity.waits_for_loader(frames):
            worker_frames = await asyncio.to_thread(stacks.of_busy_worker, self.pid, monitor_address)
        return RankSnapshot(
            self.rank,
            host,
            state,
            self.world_size,
            joined=self.joined,
            frames=frames,
            worker_frames=worker_frames,
            collectives=record.collectives,
            groups=record.groups,
            unrecorded=record.unrecorded,
            answered=answered,
            waited=max(self.pending_for, self.heartbeats.still_for),
            restartable=self.restartable,
        )

    def note_disconnection(self) -> None:
        """The kernel closes a process's sockets just before its parent can reap it and take the status."""
        stat = read_stat(self.pid)
        # Otherwise it lives on: it has run another program, or closed all its descriptors.
        exiting = len(stat) > _STAT_EXIT_CODE and int(stat[_STAT_FLAGS]) & _PF_EXITING
        if exiting and self.status is None:
            with contextlib.suppress(ValueError):
                self.status = os.waitstatus_to_exitcode(int(stat[_STAT_EXIT_CODE]))
        self.ended = bool(exiting or not stat)
        self.snapshot_arrived.set()

    def crash_stack(self) -> str:
        """What faulthandler wrote if the process crashed, as a traceback."""
        frames = self._crash_frames()
        lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in frames]
        return f"Stack (most recent call last):\n{''.join(lines)}" if lines else ""

    def _crash_frames(self) -> tuple[Frame, ...]:
        _, found, dump = stacks.read_dump(self.dump.fileno()).rpartition("Fatal Python error")
        return stacks.read_frames(dump, self.thread) if found else ()

    def _frames_from_outside(self, state: RankState) -> tuple[Frame, ...]:
        if frames := stacks.with_py_spy(self.pid):
            return frames
        silent_for = time.monotonic() - (self.unanswered_since or time.monotonic())
        if state == "running" and silent_for > _SURELY_HELD and self.signal_is_ours and not self.signal_taken:
            return stacks.with_faulthandler(self.pid, self.answering_thread, self.thread, self.dump.fileno())
        return ()


async def receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """`line.receive`, on a socket that does not block."""
    loop, so_far = asyncio.get_running_loop(), bytearray()
    while True:
        with contextlib.suppress(BlockingIOError):
            return line.receive(connection, so_far)
        readable = asyncio.Event()
        loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(connection)


def finished_kept(world_size: int) -> int:
    """How many finished operations a snapshot shows. Node 0 reads them all, so a large job sends fewer."""
    return min(max(16_384 // max(world_size, 1), 2), 32)


def read_details(message: dict[str, Any], world_size: int = 0) -> tuple[tuple[Frame, ...], Record]:
    """A rank's stack and record, from its snapshot or its last words."""
    frames = records.decode(tuple[Frame, ...], message.get("frames", []))
    callers = [
        [{"filename": file, "line": line, "name": name} for file, line, name in caller]
        for caller in message.get("callers", ())
    ]
    dumps = [
        {**dump, "entries": [{**entry, "frames": callers[entry["frames"]]} for entry in dump["entries"]]}
        for dump in message.get("dumps", ())
    ]
    members = message.get("members", {})
    ranks = {name: group["ranks"] for name, group in members.items()}
    record = read_record(dumps, ranks, finished_kept(world_size))

    # What the rank is blocked in, but no recorder shows yet.
    blocked = [Collective(name, 1, "", "nccl", "connecting") for name in message.get("connecting", ())]
    recorded = any(each.pending and each.point_to_point for each in record.collectives)
    if (transfer := message.get("transfer")) and not recorded:
        call, peer = (
            Collective(transfer["group"], 0, transfer["operation"], point_to_point=True),
            transfer["peer"],
        )
        blocked.append(
            replace(call, sends_to=(peer,))
            if call.operation == "send"
            else replace(call, receives_from=(peer,))
        )
    place = frame.place if (frame := users_frame(frames)) else ""
    groups = dict(record.groups)
    for name in {each.group for each in blocked} - {DEFAULT_GROUP} & members.keys():
        groups[name] = Group.of(members[name]["ranks"], label(members[name]["description"]))
    return frames, replace(
        record,
        collectives=(
            *record.collectives,
            *(replace(each, place=place, hidden_in=hidden_in(frames)) for each in blocked),
        ),
        groups=groups,
        unrecorded=(*record.unrecorded, *message.get("unreadable", ())),
    )
