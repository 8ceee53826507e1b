"""One start of a job's ranks: what is known of it while it runs, and what is kept of it afterwards."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from rankup.inprocess.protocol import MAIN_WORLD
from rankup.job.failures import Excerpt, ProcessFailure
from rankup.job.hang import Hang
from rankup.job.lifecycle import Lifecycle
from rankup.job.profiles import SlowRankSearch
from rankup.job.snapshots import RankSnapshot, Stance
from rankup.report import Attempt, Finding, Period

# When every rank stands in an operation for this long, they may disagree, so --stall-after is not awaited.
EARLY_SNAPSHOTS = 1.5


class Phase(enum.Enum):
    """The state of the job's latest attempt."""

    ASSEMBLING = "assembling"
    PREPARING = "preparing"
    RUNNING = "running"
    FAILING = "failing"
    FINISHED = "finished"


ATTEMPT = Lifecycle(
    "attempt",
    {
        Phase.ASSEMBLING: {
            Phase.PREPARING: "Enough nodes are ready, and none in reach has a rank of the last attempt",
            Phase.FINISHED: "A signal comes, or too few nodes do",
        },
        Phase.PREPARING: {
            Phase.RUNNING: "Every member has passed the preflight, if one was due",
            Phase.PREPARING: "No node can replace those at fault after all, so a costly repair is allowed",
            Phase.ASSEMBLING: "A member is excluded or lost",
            Phase.FINISHED: "A signal comes, or the preflight fails and no node can be replaced",
        },
        Phase.RUNNING: {
            Phase.FAILING: "A process that the job needs has failed, a node is lost, or a signal comes",
            Phase.ASSEMBLING: "The job restarts after a hang, or to take in a node",
            Phase.FINISHED: "Every command has exited, a hang ends the job, or a missing node stays away",
        },
        Phase.FAILING: {
            Phase.ASSEMBLING: "The root cause is known or overdue, and the job restarts",
            Phase.FINISHED: "The root cause is known or overdue, and the job stops",
        },
        Phase.FINISHED: {},
    },
)


@dataclass(frozen=True)
class Waits:
    """How one node's ranks of one world wait."""

    # The longest that any of them has waited in one group, in seconds.
    longest: float = 0.0
    # Whether each has an unfinished operation.
    all_pending: bool = False
    # Of those whose collectives torch does not record, the longest that one has stood at one line.
    still: float = 0.0
    world: str = MAIN_WORLD
    stance: Stance = "works"
    # Whether any of them has been seen to await a request.
    serves: bool = False


@dataclass(frozen=True)
class RasCounts:
    """What NCCL's RAS says of the whole job."""

    # Of each, only its groups and its last collectives.
    ranks: tuple[RankSnapshot, ...] = ()
    # Whether a count has grown since RAS was last asked.
    moved: bool = False
    # Its errors and warnings, where it answers in prose.
    lines: tuple[str, ...] = ()


@dataclass
class SnapshotRound:
    """One request to every node for its ranks' snapshots. Numbers are never used twice in a job."""

    number: int = 0
    asked_at: float = -1.0
    # Above 0 if part of the job was moving: then only waits of this many seconds count.
    min_wait: float = 0.0
    asked_ras: bool = False
    # By node, while it is open.
    answers: dict[int, tuple[RankSnapshot, ...]] | None = None
    nccl_logs: list[Excerpt] = field(default_factory=list)
    ras: RasCounts | None = None
    # Since when its diagnosis has been under way, if it is.
    diagnosing_since: float | None = None


@dataclass(frozen=True)
class HangCheck:
    """What the last round of snapshots showed. `hang` is why the job stands still, supposing that it does."""

    hang: Hang | None = None
    min_wait: float = 0.0
    # Whether the job had really stood still for long enough to show that, and has not moved since.
    stands: bool = False
    # The same for two rounds with the same ranks at fault, and the others in the very same calls.
    fingerprint: int = 0
    # Whether the round before had that fingerprint.
    unmoved: bool = False


@dataclass(frozen=True)
class RootCause:
    """Why an attempt's processes failed, and the exit status that goes with that."""

    finding: Finding
    status: int
    # Which of the failures came first and is no echo of another, if one is, and its fingerprint.
    first: int | None = None
    fingerprint: str = ""


@dataclass
class FailureDiagnosis:
    """The latest request to diagnose an attempt's failures. Numbers are never used twice in a job."""

    number: int = 0
    asked_at: float = 0.0
    # How many failures it was given, and the number of its round of snapshots.
    evidence: tuple[int, int] = (0, 0)
    under_way: bool = False
    # From this request or an earlier one.
    root_cause: RootCause | None = None


@dataclass(frozen=True)
class Stall:
    """A hang that has been announced, and has not ended yet."""

    hang: Hang
    since: float
    announced_at: float
    # Whether other ranks go on meanwhile.
    partial: bool = False


@dataclass
class AttemptRecord:
    """Times are in seconds since the job started. A node is given by its id."""

    number: int = 0
    started_at: float = 0.0
    hosts: tuple[str, ...] = ()
    resumed_step: int | None = None
    # When a collective last began or ended, and when a stack or the output last moved.
    progress_at: float = 0.0
    movement_at: float = 0.0
    # By rank, how many operations it has finished.
    completed: dict[int, int] = field(default_factory=dict)
    ray_hosts: dict[int, str] = field(default_factory=dict)
    waits: dict[int, tuple[Waits, ...]] = field(default_factory=dict)
    # Whether any rank is a server's, the worlds that are idle now, and when each last was.
    serves: bool = False
    idle: frozenset[str] = frozenset()
    idle_at: dict[str, float] = field(default_factory=dict)

    round: SnapshotRound = field(default_factory=SnapshotRound)
    check: HangCheck = field(default_factory=HangCheck)
    early_after: float = EARLY_SNAPSHOTS
    asked_early: bool = False
    # When the first GPU operation that was unfinished in the last round of snapshots times out.
    times_out_at: float | None = None
    # The nodes that left the last round of snapshots unanswered.
    unanswered: tuple[int, ...] = ()
    # By node, those of its latest snapshots.
    symptoms: dict[int, tuple[str, ...]] = field(default_factory=dict)
    stall: Stall | None = None
    # The latest that has ended, with the time of that.
    last_stall: tuple[Stall, float] | None = None
    past_stalls: list[Period] = field(default_factory=list)
    slow: SlowRankSearch = field(default_factory=SlowRankSearch)

    # In order of arrival.
    failures: list[ProcessFailure] = field(default_factory=list)
    # When the first and the latest of them came.
    failed_at: float = 0.0
    last_failed_at: float = 0.0
    diagnosis: FailureDiagnosis = field(default_factory=FailureDiagnosis)
    failure_shown: bool = False
    hang_before_failure: Finding | None = None
    # A cause that is known without a failed process: a lost node, or a hang that the ranks were killed for.
    known_cause: Finding | None = None
    # Whether the launcher has restarted its ranks by itself since the failures.
    launcher_restarted: bool = False
    # Whether only rankup keeps the command from ending, so that a failure is fatal.
    survivors_kept: bool = False
    # When SIGUSR1 or SIGUSR2 was last passed on.
    user_signal_at: float | None = None

    @property
    def all_waits(self) -> Iterator[Waits]:
        return (each for waits in self.waits.values() for each in waits)

    @property
    def worlds(self) -> set[str]:
        """Those that have a living rank."""
        return {each.world for each in self.all_waits}

    @property
    def is_idle(self) -> bool:
        return bool(self.idle) and self.idle >= self.worlds

    @property
    def longest_wait(self) -> float:
        return max((each.longest for each in self.all_waits), default=0.0)

    @property
    def longest_still(self) -> float:
        return max((each.still for each in self.all_waits), default=0.0)

    @property
    def has_trained(self) -> bool:
        """Whether a rank has finished a collective that torch records."""
        return any(self.completed.values())

    @property
    def first_failure(self) -> ProcessFailure | None:
        """The earliest that is no echo of another, as far as that has been diagnosed."""
        found = self.diagnosis.root_cause
        return self.failures[found.first] if found and found.first is not None else None

    @property
    def evidence(self) -> tuple[int, int]:
        """What a diagnosis of the failures would be given now."""
        return len(self.failures), self.round.number - (self.round.answers is not None)

    @property
    def launcher_restarts(self) -> bool:
        return bool(self.failures) and self.failures[-1].restartable


@dataclass(frozen=True)
class FailureMark:
    """What the policy must remember of a failure, to know it again."""

    # The nodes at fault.
    nodes: tuple[int, ...] = ()
    # The pairs of hosts that failed to talk.
    pairs: tuple[tuple[str, str], ...] = ()
    # For an exception, its type and its frames.
    exception: str = ""
    # How far the rank had got.
    collectives: int = 0
    counters: tuple[tuple[str, int], ...] = ()


@dataclass
class PastAttempt:
    entry: Attempt
    # None if it was stopped only to take in a node.
    mark: FailureMark | None
    # When it last made progress, until a later attempt has made some.
    idle_since: float | None

    def add_to_decision(self, note: str) -> None:
        self.entry = replace(self.entry, decision=f"{self.entry.decision} {note}"[:2000])
