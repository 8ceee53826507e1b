"""The one model of a job."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankup.inprocess.protocol import MAIN_WORLD
from rankup.job.attempts import AttemptRecord, PastAttempt, Phase
from rankup.job.hang import Hang
from rankup.job.nodes import NODE_0, NodeRecord, Role
from rankup.job.settings import PolicySettings
from rankup.job.snapshots import ANY_BACKEND as ANY_BACKEND
from rankup.job.snapshots import RankSnapshot as RankSnapshot
from rankup.job.snapshots import RankState as RankState
from rankup.job.snapshots import together
from rankup.job.spec import Node
from rankup.job.training import TrainingRecord
from rankup.report import Finding, Waiting

# After a rank's death, this much standing still is a stall.
_STALL_AFTER_A_DEATH = 2.0


@dataclass(frozen=True)
class Preparation:
    """One node's outcome of the preflight. All but `failure` is node 0's to say."""

    failure: Finding | None = None
    store_port: int = 0
    # Whether nothing but the master port can be reached.
    one_port: bool = False
    backend: str | None = None
    replaces: tuple[str, ...] = ()


@dataclass(frozen=True)
class EndingSignal:
    """The first signal that told rankup to end, on some node."""

    node: int
    number: int
    at: float
    # How many of the attempt's failures came before it.
    failures_before: int
    # The rank that got it, if rankup did not.
    rank: int | None = None


@dataclass
class JobState:
    """Logs and dumps give only the first few fields. A live job's change through `fold.apply` alone.

    Node 0 hears of all nodes. Any other hears of itself, and of what node 0 decides.
    """

    # Those that anything is known of. In a live job, as of the last round of snapshots.
    ranks: Mapping[int, RankSnapshot] = field(default_factory=dict)
    world_size: int = 0
    # Where a live job has several worlds, the ranks of each. `ranks` are then those of the one that trains.
    worlds: Mapping[str, Mapping[int, RankSnapshot]] = field(default_factory=dict)
    # What rankup could not see.
    blind_spots: tuple[str, ...] = ()
    # Whether it runs under `rankup run`, and was not rebuilt from dumps or logs.
    live: bool = False

    settings: PolicySettings = field(default_factory=PolicySettings)
    # The node whose view this is.
    here: int = NODE_0
    nodes: dict[int, NodeRecord] = field(default_factory=dict)
    # The nodes of the latest attempt, in order of node rank, and the most that any attempt had.
    members: tuple[int, ...] = ()
    most_members: int = 0
    # Those of them that were in no attempt before.
    newcomers: tuple[int, ...] = ()
    # When a node last became ready, and whether this node's own link is down.
    ready_at: float = 0.0
    own_link_down: bool = False
    # Whether node 0 decides no more, so that each node concludes for itself.
    node_0_withdrew: bool = False
    # Whether this node holds its ranks still, since their place may be given away.
    held: bool = False
    # How long rankup itself last stood still, and when it will have heard the other nodes again.
    paused_for: float = 0.0
    stale_until: float = 0.0

    phase: Phase = Phase.ASSEMBLING
    phase_since: float = 0.0
    # Counts the preflights, and has each node's outcome of the latest.
    preparation: int = 0
    prepared: dict[int, Preparation] = field(default_factory=dict)
    prepared_at: float = 0.0
    # The members that it may fail, where it would otherwise slow all down for them.
    replaceable: tuple[int, ...] = ()
    # Whether a rank of any attempt has been seen to call NCCL.
    used_nccl: bool = False
    # Whether a failure or a change of nodes calls for a fresh check.
    recheck: bool = False

    attempt: AttemptRecord = field(default_factory=AttemptRecord)
    past: list[PastAttempt] = field(default_factory=list)
    training: TrainingRecord = field(default_factory=TrainingRecord)
    # The restarts that count against --max-restarts.
    restarts: int = 0
    # Why the latest attempt ended or a node was excluded, and the exit status that goes with that.
    last_failure: Finding | None = None
    last_status: int = 1
    signal: EndingSignal | None = None
    warnings: list[Finding] = field(default_factory=list)
    # How much each rank has waited, over all attempts. The last stretch is the latest round of profiles.
    waiting: list[Waiting] = field(default_factory=list)
    # What has been said once, and is not to be said again.
    said: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls, snapshots: Iterable[RankSnapshot], blind_spots: Iterable[str] = (), live: bool = False
    ) -> JobState:
        ranks = {each.rank: each for each in sorted(snapshots, key=lambda each: each.rank)}
        size = max((max(each.world_size, each.rank + 1) for each in ranks.values()), default=0)
        return cls(ranks, size, blind_spots=tuple(blind_spots), live=live)

    @classmethod
    def after_rendezvous(cls, nodes: Sequence[Node], here: int, settings: PolicySettings) -> JobState:
        states = dict(enumerate(map(NodeRecord.of, nodes)))
        members = tuple(number for number, node in enumerate(nodes) if not node.late)
        return cls(live=True, settings=settings, here=here, nodes=states, members=members)

    def of_world(self, name: str) -> JobState:
        """As if that world were the only one."""
        if name not in self.worlds:
            return self
        seen = JobState.of(self.worlds[name].values())
        return replace(self, ranks=seen.ranks, world_size=seen.world_size)

    @property
    def busy_worlds(self) -> dict[str, JobState]:
        """Of several, those that were not idle in the last round of snapshots."""
        busy = (
            name
            for name, ranks in self.worlds.items()
            if together(each.stance for each in ranks.values()) != "awaits"
        )
        return {name: self.of_world(name) for name in busy} if self.worlds else {MAIN_WORLD: self}

    @property
    def is_node_0(self) -> bool:
        return self.here == NODE_0

    @property
    def is_running(self) -> bool:
        """Whether an attempt has started, and has not been ended."""
        return self.phase in (Phase.RUNNING, Phase.FAILING)

    @property
    def stall_after(self) -> float:
        """After how long a job that stands still is stalled, as things are now."""
        after_a_death = self.attempt.failures and not self.attempt.launcher_restarts
        return min(self.settings.patience, _STALL_AFTER_A_DEATH) if after_a_death else self.settings.patience

    @property
    def active(self) -> list[int]:
        """The members that have not been excluded or lost."""
        return [node for node in self.members if self.nodes[node].role is Role.ACTIVE]

    @property
    def watched(self) -> list[int]:
        """The active nodes whose ranks this node hears of."""
        return [node for node in self.active if self.is_node_0 or node == self.here]

    @property
    def hang(self) -> Hang | None:
        """Why the job stands still now, if it does and has been diagnosed."""
        check = self.attempt.check
        if not check.stands or (check.min_wait and self.attempt.longest_wait < self.settings.patience):
            return None
        return check.hang

    def hostname(self, node: int) -> str:
        return self.nodes[node].node.hostname
