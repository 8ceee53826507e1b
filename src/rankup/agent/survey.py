"""Asks every node where its ranks stand, and makes one picture of the answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from rankup.agent import messages
from rankup.agent.messages import Sighting
from rankup.control.cluster import HEARTBEAT, Cluster
from rankup.diagnose.hangs import find_hang
from rankup.diagnose.waits import WaitGraph
from rankup.diagnose.wording import who_waits
from rankup.job.hang import Hang, HangKind
from rankup.job.state import JobState, RankSnapshot

_ANSWER_TIME = 8.0
_LOST_AFTER = 4 * HEARTBEAT


@dataclass(frozen=True)
class Picture:
    """The job as it was at `taken_at`. `hang` is why it stands still, supposing that it does."""

    taken_at: float = 0.0
    job: JobState = field(default_factory=JobState)
    hang: Hang | None = None
    # Above 0 if part of the job was moving: then only waits of this many seconds count.
    min_wait: float = 0.0
    # Whether the picture before showed the same ranks at fault, and the others in the very same calls.
    unmoved: bool = False


class Surveyor:
    def __init__(self, cluster: Cluster, link_is_down: Callable[[], bool]) -> None:
        self.picture = Picture()
        self.asked_at = 0.0
        # The nodes whose connection has closed, and those whose command has ended.
        self.left: set[int] = set()
        self.ended: set[int] = set()
        self.blind_spots: list[str] = []
        self._cluster, self._link_is_down = cluster, link_is_down
        self._number, self._min_wait = 0, 0.0
        self._answers: dict[int, tuple[RankSnapshot, ...]] | None = None

    @property
    def busy(self) -> bool:
        return self._answers is not None

    @property
    def nodes(self) -> Sequence[int]:
        """Those that this node can reach: all from the leader, else only itself."""
        return range(self._cluster.size) if self._cluster.leads else [self._cluster.index]

    def ask(self, now: float, min_wait: float = 0.0) -> None:
        if not self.busy:
            self._min_wait = min_wait
            self._number, self._answers, self.asked_at = self._number + 1, {}, now
            self._cluster.send(messages.SURVEY, self._number, to=self.nodes)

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
        job = JobState.of(sorted(seen, key=lambda each: each.joined), self.blind_spots, live=True)
        # A verdict on part of the ranks would blame the rest.
        hang = None if owing else self._lost_contact(job) or find_hang(job, self._min_wait)
        picture = Picture(self.asked_at, job, hang, self._min_wait)
        self.picture = replace(picture, unmoved=_standing(picture) == _standing(self.picture))
        self._answers = None

    def is_lost(self, node: int) -> bool:
        return node in self.left or self._cluster.silence(node) > _LOST_AFTER

    def silent_nodes(self) -> list[int]:
        peers = range(1, self._cluster.size) if self._cluster.leads else [0]
        return [node for node in peers if node not in self.left | self.ended and self.is_lost(node)]

    def _lost_contact(self, job: JobState) -> Hang | None:
        cluster, silent = self._cluster, self.silent_nodes()
        if not silent:
            return None
        if self._link_is_down():
            finding = cluster.blame("peer-unreachable", [cluster.index], "has lost its network link.")
        else:
            here = cluster.nodes[cluster.index].hostname
            what = f"fell silent, as seen from {here}: the link is cut, or the host is down or frozen."
            finding = cluster.blame("peer-unreachable", silent, what)
        graph = WaitGraph(job)
        if waiting := who_waits(graph, graph.pending):
            finding = replace(finding, summary=f"{finding.summary}\nMeanwhile {waiting}.")
        return Hang(HangKind.TRANSPORT, finding, place=f"lost {silent}")


def _standing(picture: Picture) -> object:
    hang = picture.hang
    calls = {
        rank: (each.pending, each.frames)
        for rank, each in picture.job.ranks.items()
        if each.pending and (each.waited or 0) >= picture.min_wait
    }
    return hang and (hang.kind, hang.finding.ranks, hang.place, hang.fatal, calls)
