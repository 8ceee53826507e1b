"""Asks this node's ranks for their heartbeats, and sums them up in one for the coordinator."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from rankup.agent.polling import Polling
from rankup.agent.rank_state import RankPhase
from rankup.agent.ranks import MonitoredRank
from rankup.inprocess import protocol
from rankup.job.attempts import Waits
from rankup.job.events import Heartbeat
from rankup.job.snapshots import together

# A thread that has stood at one line for less is not worth a heartbeat.
_SHORTEST_STANDSTILL = 2.0


class NodeHeartbeats:
    """One is sent only while something changes, waits or is idle."""

    def __init__(
        self,
        ranks: Callable[[], Sequence[MonitoredRank]],
        bytes_written: Callable[[], int],
        tell: Callable[[Heartbeat], None],
    ) -> None:
        self._ranks, self._bytes_written, self._tell = ranks, bytes_written, tell
        self._polling = Polling()
        self._collectives_moved = self._code_moved = False
        self._bytes_told, self._waits_told = 0, tuple[Waits, ...]()
        self._completed_told: dict[int, int] = {}

    def ask(self, patience: float) -> None:
        self.send()
        living = self._living()
        asked = self._polling.whom(living, patience)
        for rank in asked:
            # Samples can be compared only if all ranks take them at the same moments.
            rank.ask(protocol.AskHeartbeat(kind="heartbeat", sample=len(asked) == len(living)))

    def take(self, rank: MonitoredRank, heartbeat: protocol.Heartbeat) -> None:
        collectives, code = rank.take_heartbeat(heartbeat)
        self._collectives_moved |= collectives
        self._code_moved |= code

    def follow_up(self, rank: MonitoredRank) -> None:
        """After its answer to `ask`."""
        if self._polling.asks_one and rank.heartbeats.longest_wait:
            # It may be a mismatch, which must not wait for the next beat.
            self.ask(patience=0.0)
        elif not any(each.unanswered_since for each in self._living()):
            self.send()

    def note_progress(self) -> None:
        """For a step that no recorder shows, such as a rank's start."""
        self._collectives_moved = True

    def send(self) -> None:
        ranks, living, written = self._ranks(), self._living(), self._bytes_written()
        working = [rank for rank in living if rank.phase not in (RankPhase.EXITING, RankPhase.FAILING)]
        # A rank that waits for rankup is not stalled, and nor are those that wait for it.
        held_up = any(rank.phase is RankPhase.WAITING for rank in living)
        worlds = defaultdict(list)
        for rank in working:
            worlds[rank.world].append(rank)
        waits = tuple(Waits(world=name) if held_up else _waits(each) for name, each in worlds.items())
        # A server logs health checks and statistics, however it is.
        has_written = written != self._bytes_told and not any(rank.has_served for rank in living)
        counts = {rank.rank: rank.heartbeats.completed for rank in ranks}
        changed = {rank: count for rank, count in counts.items() if count != self._completed_told.get(rank)}
        collectives, code = (
            self._collectives_moved or held_up,
            self._code_moved or has_written,
        )
        if collectives or code or waits != self._waits_told or any(each.stance == "awaits" for each in waits):
            begun = working[0].heartbeats.begun if working else 0
            self._tell(Heartbeat(collectives, code, waits, changed, round(time.monotonic(), 4), begun))
            self._completed_told = counts
        self._collectives_moved = self._code_moved = False
        self._bytes_told, self._waits_told = written, waits

    def _living(self) -> list[MonitoredRank]:
        return [rank for rank in self._ranks() if not rank.phase.has_exited]


def _waits(ranks: Sequence[MonitoredRank]) -> Waits:
    """Of one world."""
    longest = max((rank.heartbeats.longest_wait for rank in ranks), default=0.0)
    unrecorded = [
        rank
        for rank in ranks
        if rank.phase.answers
        and (rank.is_an_engines or not rank.heartbeats.completed)
        and rank.stance != "awaits"
    ]
    now = time.monotonic()
    still = max(
        (each.heartbeats.at_one_line_for(now if each.is_overdue else None) for each in unrecorded),
        default=0.0,
    )
    all_pending = all(rank.heartbeats.pending for rank in ranks)
    still = round(still, 0) if still >= _SHORTEST_STANDSTILL else 0.0
    stance = together(rank.stance for rank in ranks)
    serves = stance == "awaits" or any(rank.has_served for rank in ranks)
    return Waits(round(longest, 2), all_pending, still, ranks[0].world, stance, serves)
