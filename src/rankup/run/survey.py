"""Asks every node where its ranks stand, and makes one picture of the answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rankup.diagnosis.snapshot import Snapshot
from rankup.diagnosis.stall import Stall, find_stall, who_waits
from rankup.run import messages
from rankup.run.messages import Sighting
from rankup.wire.team import HEARTBEAT, Team

_ANSWER_TIME = 8.0
_LOST_AFTER = 4 * HEARTBEAT


@dataclass(frozen=True)
class Picture:
    """The job as it was at `taken_at`. `stall` is why it stands still, supposing that it does."""

    taken_at: float = 0.0
    snapshots: Sequence[Snapshot] = ()
    stall: Stall | None = None
    # Whether the waiting ranks were at the very same lines in the picture before.
    unmoved: bool = False


class Surveyor:
    def __init__(self, team: Team, link_is_down: Callable[[], bool]) -> None:
        self.picture = Picture()
        self.asked_at = 0.0
        # The nodes whose connection has closed, and those whose command has ended.
        self.left: set[int] = set()
        self.ended: set[int] = set()
        self.blind_spots: list[str] = []
        self._team, self._link_is_down = team, link_is_down
        self._number = 0
        self._answers: dict[int, tuple[Snapshot, ...]] | None = None

    @property
    def busy(self) -> bool:
        return self._answers is not None

    @property
    def nodes(self) -> Sequence[int]:
        """Those that this node can reach: all from the leader, else only itself."""
        return range(self._team.size) if self._team.leads else [self._team.index]

    def ask(self, now: float) -> None:
        if not self.busy:
            self._number, self._answers, self.asked_at = self._number + 1, {}, now
            self._team.send(messages.SURVEY, self._number, to=self.nodes)

    def hear(self, node: int, sighting: Sighting) -> None:
        if self._answers is not None and sighting.survey == self._number:
            self._answers[node] = sighting.snapshots

    def develop(self, now: float) -> None:
        """Make the new picture, once every node that can answer has."""
        if self._answers is None:
            return
        owing = [node for node in self.nodes if node not in self._answers and not self.is_lost(node)]
        if owing and now - self.asked_at < _ANSWER_TIME:
            return
        seen = [snapshot for snapshots in self._answers.values() for snapshot in snapshots]
        # A script that spawns the real ranks may have a rank's variables itself.
        by_rank = {snapshot.rank: snapshot for snapshot in sorted(seen, key=lambda each: each.joined)}
        snapshots = [by_rank[rank] for rank in sorted(by_rank)]
        # A verdict on part of the ranks would blame the rest.
        stall = None if owing else self._lost_contact(snapshots) or find_stall(snapshots)
        unmoved = _waiters(snapshots) == _waiters(self.picture.snapshots)
        self.picture, self._answers = Picture(self.asked_at, snapshots, stall, unmoved), None

    def is_lost(self, node: int) -> bool:
        return node in self.left or self._team.silence(node) > _LOST_AFTER

    def silent_nodes(self) -> list[int]:
        peers = range(1, self._team.size) if self._team.leads else [0]
        return [node for node in peers if node not in self.left | self.ended and self.is_lost(node)]

    def _lost_contact(self, snapshots: Sequence[Snapshot]) -> Stall | None:
        team, silent = self._team, self.silent_nodes()
        if not silent:
            return None
        if self._link_is_down():
            finding = team.blame("peer-unreachable", [team.index], "has lost its network link.")
        else:
            here = team.nodes[team.index].hostname
            what = f"fell silent, as seen from {here}: the link is cut, or the host is down or frozen."
            finding = team.blame("peer-unreachable", silent, what)
        if waiting := who_waits(snapshots):
            finding = replace(finding, summary=f"{finding.summary}\nMeanwhile {waiting}.")
        return Stall(finding, f"lost {silent}")


def _waiters(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    return [snapshot for snapshot in snapshots if snapshot.waits]
