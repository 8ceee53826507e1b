"""One start of a job's ranks: what is known of it while it runs, and what is kept of it afterwards."""

from __future__ import annotations

from dataclasses import dataclass, field

from rankup.job.failures import ProcessFailure
from rankup.job.hang import Hang
from rankup.job.profiles import SlowRankSearch
from rankup.job.snapshots import RankSnapshot
from rankup.report import Attempt, Finding, Period

# When every rank stands in an operation for this long, they may disagree, so look before --stall-after.
EARLY_LOOK = 1.5


@dataclass(frozen=True)
class Waits:
    """How one node's ranks wait."""

    # The longest that any of them has waited in one group, in seconds.
    longest: float = 0.0
    # Whether each has an unfinished operation.
    all_pending: bool = False
    # Of those whose collectives torch does not record, the longest that one has stood at one line.
    still: float = 0.0


@dataclass
class SnapshotRound:
    """One request to every node for its ranks' snapshots."""

    number: int = 0
    asked_at: float = -1.0
    # Above 0 if part of the job was moving: then only waits of this many seconds count.
    min_wait: float = 0.0
    # By node, while it is open.
    answers: dict[int, tuple[RankSnapshot, ...]] | None = None


@dataclass(frozen=True)
class HangCheck:
    """What the last round of snapshots showed. `hang` is why the job stands still, supposing that it does."""

    hang: Hang | None = None
    min_wait: float = 0.0
    # Whether the job had really stood still for long enough to show that, and has not moved since.
    stands: bool = False
    # Whether the round before showed the same ranks at fault, and the others in the very same calls.
    unmoved: bool = False


@dataclass(frozen=True)
class Stall:
    """A hang that has been announced, and has not ended yet."""

    hang: Hang
    since: float
    announced_at: float
    # Whether other ranks go on meanwhile.
    partial: bool = False


@dataclass
class AttemptState:
    """Times are in seconds since the job started. A node is given by its id."""

    number: int = 0
    started_at: float = 0.0
    hosts: tuple[str, ...] = ()
    # When a collective last began or ended, and when a stack or the output last moved.
    progress_at: float = 0.0
    movement_at: float = 0.0
    # By rank, how many operations it has finished.
    completed: dict[int, int] = field(default_factory=dict)
    waits: dict[int, Waits] = field(default_factory=dict)
    # The nodes whose command has ended.
    ended: set[int] = field(default_factory=set)

    round: SnapshotRound = field(default_factory=SnapshotRound)
    check: HangCheck = field(default_factory=HangCheck)
    early_look: float = EARLY_LOOK
    looked_early: bool = False
    stall: Stall | None = None
    past_stalls: list[Period] = field(default_factory=list)
    slow: SlowRankSearch = field(default_factory=SlowRankSearch)

    # In order of arrival.
    failures: list[ProcessFailure] = field(default_factory=list)
    failed_at: float = 0.0
    failure_shown: bool = False
    hang_before_failure: Finding | None = None
    # A cause that is known without a failed process: a lost node, or a hang that the ranks were killed for.
    known_cause: Finding | None = None
    # Since when it is certain to end.
    doomed_at: float | None = None
    # Whether the launcher has restarted its ranks by itself since the failures.
    launcher_restarted: bool = False
    # When SIGUSR1 or SIGUSR2 was last passed on.
    user_signal_at: float | None = None

    @property
    def longest_wait(self) -> float:
        return max((each.longest for each in self.waits.values()), default=0.0)

    @property
    def launcher_restarts(self) -> bool:
        return bool(self.failures) and self.failures[-1].restartable


@dataclass(frozen=True)
class FailureMark:
    """What the policy must remember of a failure, to know it again."""

    # The nodes at fault.
    nodes: tuple[int, ...] = ()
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
