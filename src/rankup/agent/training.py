"""The training of one attempt's ranks on this node: what they save, and their save at a fault or a signal."""

from __future__ import annotations

import asyncio
import contextlib
import os
import struct
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from rankup.agent import notes, secrets
from rankup.agent.rank_server import Caller
from rankup.coordinator.endings import FAILING_TIME
from rankup.inprocess import protocol
from rankup.job import events
from rankup.job.training import Beginning, Fingerprint, TornCheckpoint, TrainingState

# After a failure, survivors are kept for this long for node 0's word.
_DECISION_TIME = FAILING_TIME + 5.0
_ASK_AGAIN = 0.05


@dataclass
class _Rescuer:
    pid: int
    ordered: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: protocol.Rescued | None = None


class TrainingMonitor:
    def __init__(self, emit: Callable[[events.NodeEvent], None], has_failed: Callable[[], bool]) -> None:
        self._emit, self._has_failed = emit, has_failed
        self.ledgers: set[str] = set()
        # By pid, the memory in which a rank counts its steps.
        self._pages: dict[int, int] = {}
        self._may_begin, self._unwatched = asyncio.Event(), False
        # The saves that a rank has begun and not finished, by rank and path.
        self._unfinished: dict[tuple[int, str], TornCheckpoint] = {}
        self._rescuers: dict[int, _Rescuer] = {}
        # The ranks that may yet have to save, and so must stay. None until the attempt is being ended.
        self._needed: Collection[int] | None = None
        self._kept_since: float | None = None
        self.saves_on_signal = False

    async def on_call(self, caller: Caller, call: protocol.Call) -> None:
        if call["kind"] == "counting":
            if caller.fds and caller.pid not in self._pages:
                self._pages[caller.pid] = caller.fds.pop()
        elif call["kind"] == "beginning":
            await self._on_beginning(call)
        elif call["kind"] == "saving":
            self._unfinished[call["rank"], call["path"]] = TornCheckpoint(call["path"])
            self._emit(events.Saving(call["rank"], call["path"], call["pointer"]))
        elif call["kind"] == "saved":
            self._unfinished.pop((call["rank"], call["path"]), None)
            state = _state(call["state"]) if call["state"] else None
            self._emit(events.Saved(call["rank"], call["path"], call["steps"], state))
        elif call["kind"] == "ledger opened":
            self.ledgers.add(call["path"])
        elif call["kind"] == "checkpoint news":
            notes.say(secrets.scrub(call["text"]))
        elif call["kind"] == "preempted":
            # After a failure it is the launcher's, which ends the survivors.
            if self._needed is None and not self._has_failed():
                self._emit(events.Signalled(call["number"], call["rank"]))
        elif call["kind"] == "standing by":
            await self._on_standing_by(caller, call["rank"])
        elif call["kind"] == "rescued":
            for rescuer in self._rescuers.values():
                if rescuer.pid == caller.pid:
                    rescuer.outcome = call
        elif call["kind"] == "leaving" and self._keeps_any([caller.pid]):
            await asyncio.sleep(_ASK_AGAIN)
            caller.reply(protocol.Reply(wait=True))

    @property
    def unfinished(self) -> Collection[TornCheckpoint]:
        return set(self._unfinished.values())

    @property
    def step_seconds(self) -> float:
        done = self.trained()
        return done.seconds / done.steps if done and done.steps else 0.0

    def holds_the_launcher(self, pids: Collection[int]) -> bool:
        """Whether it must not end these ranks yet."""
        return self.saves_on_signal or self._keeps_any(pids)

    def let_begin(self) -> None:
        self._may_begin.set()

    def give_up(self) -> None:
        self._unwatched, self._needed = True, ()
        self.let_begin()

    def keep(self, ranks: Collection[int]) -> None:
        """The attempt is being ended, and no other rank will have to save."""
        self._needed = ranks

    def saving_on_sigterm(self, pids: Collection[int]) -> list[int]:
        """Those in which the signal only sets rankup's flag."""
        return [pid for pid in pids if pid in self._pages and self._read(pid)[protocol.PAGE_SAVES_ON_SIGTERM]]

    def order_rescue(self, rank: int) -> int | None:
        """Returns its pid, unless it does not stand by."""
        if rescuer := self._rescuers.get(rank):
            rescuer.ordered.set()
        return rescuer.pid if rescuer else None

    def rescued(self, rank: int) -> protocol.Rescued | None:
        return self._rescuers[rank].outcome

    def tell_of_rescue(self, saved: bool, text: str) -> None:
        notes.say(text := secrets.scrub(text))
        self._emit(events.RescueEnded(saved, text))

    def trained(self) -> events.Trained | None:
        pages = [self._read(pid) for pid in self._pages]
        if not (page := max(pages, key=lambda each: each[protocol.PAGE_STEPS], default=None)):
            return None
        return events.Trained(page[protocol.PAGE_STEPS], round(page[protocol.PAGE_MILLISECONDS] / 1000, 3))

    def close(self) -> None:
        """Once the ranks are gone."""
        if trained := self.trained():
            self._emit(trained)
        while self._pages:
            os.close(self._pages.popitem()[1])

    async def _on_beginning(self, call: protocol.Beginning) -> None:
        if not self._unwatched:
            self._may_begin.clear()
            state = _state(call["state"])
            self._emit(events.Begins(Beginning(state, call["framework"], call["step"], call["overwrites"])))
            await self._may_begin.wait()

    async def _on_standing_by(self, caller: Caller, rank: int) -> None:
        rescuer = self._rescuers[rank] = _Rescuer(caller.pid)
        await rescuer.ordered.wait()
        caller.reply(protocol.Reply())

    def _keeps_any(self, pids: Collection[int]) -> bool:
        return any(self._keeps(rank) for rank, each in self._rescuers.items() if each.pid in pids)

    def _keeps(self, rank: int) -> bool:
        if self._needed is not None:
            return rank in self._needed
        if not self._has_failed():
            return False
        if self._kept_since is None:
            self._kept_since = time.monotonic()
            self._emit(events.SurvivorsKept())
        return time.monotonic() - self._kept_since < _DECISION_TIME

    def _read(self, pid: int) -> tuple[int, ...]:
        with contextlib.suppress(OSError, struct.error):
            return struct.unpack("3q", os.pread(self._pages[pid], 24, 0))
        return 0, 0, 0


def _state(state: protocol.TrainingState) -> TrainingState:
    weights = state["weights"]
    fingerprint = Fingerprint(weights["shapes"], tuple(weights["values"])) if weights else None
    return TrainingState(fingerprint, state["optimizer_steps"])
