"""One rank, as its supervisor knows it."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from rankup import records
from rankup.diagnosis.snapshot import Snapshot, State
from rankup.logs.flight import Collective, Frame, read_collectives
from rankup.run import stacks
from rankup.run.inside import line
from rankup.run.tree import read_stat

_PF_EXITING = 0x4
_STAT_FLAGS, _STAT_EXIT_CODE = 6, 49
# faulthandler reads other threads' frames without a lock. That is safe only once they stand still.
_SURELY_HELD = 1.5


@dataclass(eq=False)
class WatchedRank:
    pid: int
    connection: socket.socket
    dump_fd: int
    # -1 until it has said hello.
    rank: int = -1
    world_size: int = 0
    joined: bool = False
    parent: int = 0
    thread: int = 0
    watching_thread: int = 0
    restartable: bool = False
    tapped: bool = False
    # Whether its launcher has treated it as a rank.
    vouched_for: bool = False

    counters: str = ""
    position: str = ""
    frames: tuple[Frame, ...] = ()
    collectives: tuple[Collective, ...] = ()
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    unanswered_since: float | None = None
    snapshot_arrived: threading.Event = field(default_factory=threading.Event)

    raised: bool = False
    said_goodbye: bool = False
    ended: bool = False
    # None while it runs, and if it was reaped before its status could be read.
    status: int | None = None
    mourned: bool = False

    @property
    def state(self) -> State:
        if self.raised or self.status or (self.ended and self.status is None and not self.said_goodbye):
            return "dead"
        if self.ended:
            return "finished"
        if read_stat(self.pid)[:1] in ([b"T"], [b"t"]):
            return "stopped"
        return "exiting" if self.said_goodbye else "running"

    def ask(self, kind: str) -> None:
        """Never waits, and never piles pulses up for a rank that does not read them."""
        if self.ended or self.raised or self.said_goodbye or (kind == "pulse" and self.unanswered_since):
            return
        self.unanswered_since = self.unanswered_since or time.monotonic()
        with contextlib.suppress(OSError):
            line.send(self.connection, {"kind": kind}, flags=socket.MSG_DONTWAIT)

    def take_details(self, message: dict[str, Any]) -> None:
        self.frames = records.decode(tuple[Frame, ...], message.get("frames", []))
        self.collectives = read_collectives(message)
        self.groups = records.decode(dict[str, tuple[int, ...]], message.get("groups", {}))

    def snapshot(self, host: str, deadline: float) -> Snapshot:
        """After `ask("snapshot")`. A rank that gives no answer is read from outside."""
        if self.state == "running":
            self.snapshot_arrived.wait(max(deadline - time.monotonic(), 0))
        state, frames = self.state, self.frames
        collectives = self.collectives
        if state in ("running", "stopped") and not self.snapshot_arrived.is_set():
            frames, collectives = self._frames_from_outside(state), ()
        return Snapshot(
            self.rank,
            host,
            state,
            self.world_size,
            self.joined,
            frames,
            collectives,
            self.groups,
            self.restartable,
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

    def crash_stack(self) -> str:
        """What faulthandler wrote if the process crashed, as a traceback."""
        _, found, dump = stacks.read_dump(self.dump_fd).rpartition("Fatal Python error")
        frames = stacks.read_frames(dump, self.thread) if found else ()
        lines = [f'  File "{frame.file}", line {frame.line}, in {frame.function}\n' for frame in frames]
        return f"Stack (most recent call last):\n{''.join(lines)}" if lines else ""

    def _frames_from_outside(self, state: State) -> tuple[Frame, ...]:
        if frames := stacks.with_py_spy(self.pid):
            return frames
        if (
            state == "running"
            and time.monotonic() - (self.unanswered_since or time.monotonic()) > _SURELY_HELD
        ):
            return stacks.with_faulthandler(self.pid, self.watching_thread, self.thread, self.dump_fd)
        return ()
