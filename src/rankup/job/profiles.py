"""How the ranks spend their time, and what is known so far of those that may be slow."""

from __future__ import annotations

import enum
import itertools
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from rankup.report import Finding

Positive = Annotated[int, msgspec.Meta(gt=0)]
_SHORTEST_SPAN = 3.5


class Activity(enum.Enum):
    # Blocked on other ranks.
    WAITING = "waiting"
    # Blocked on its own GPU, which may be waiting for other ranks.
    GPU = "gpu"
    # Saving, evaluating, compiling or importing.
    EXTRA_WORK = "extra work"
    LOADER = "loader"
    GC = "gc"
    CODE = "code"


class Spent(msgspec.Struct, frozen=True, array_like=True):
    """`place` is a line of the user's code. It is empty for all the places that are too rare to list."""

    activity: Activity
    place: str
    samples: float


class Arrivals(msgspec.Struct, frozen=True, array_like=True):
    """When a rank began the collectives of one group, as the mean time of each block of `block` of them.

    The first is block number `first`. Times are in seconds after the profile's `start`.
    """

    group: str
    size: int
    per_second: float
    block: Positive
    first: int
    times: tuple[float, ...]


class GpuClock(msgspec.Struct, frozen=True, array_like=True):
    """`speed` is the clock over its maximum. `throttled` is the reason, if heat or a fault holds it down."""

    speed: float
    throttled: str = ""


class RankProfile(msgspec.Struct, frozen=True, array_like=True):
    """One rank during one round. `start` is on its node's clock."""

    rank: int
    start: float
    samples: Positive
    spent: tuple[Spent, ...]
    arrivals: tuple[Arrivals, ...] = ()
    # The share of the time in which it was ready to run, and had no CPU.
    starved: float = 0.0
    on_gpu: bool = False
    gpu: GpuClock | None = None
    # Whether it sends and receives, and ranks that this links it to. None until its recorders have been read.
    transfers: bool = False
    partners: tuple[int, ...] | None = None

    @property
    def waiting(self) -> float:
        waits = (Activity.WAITING, Activity.GPU)
        return sum(each.samples for each in self.spent if each.activity in waits) / self.samples


class Suspect(msgspec.Struct, frozen=True):
    """A rank that has been late, with the sums of the rounds since."""

    # Round by round, how far it was behind its peers in each part, or what its throttled GPU loses.
    lags: tuple[tuple[float, ...], ...] = ()
    # The same with its extra work, which only rank 0 has.
    gross_lags: tuple[tuple[float, ...], ...] = ()
    samples: int = 0
    spent: tuple[Spent, ...] = ()
    # Its peers' mean, for as many samples.
    peers_spent: tuple[Spent, ...] = ()
    # The samples in which it had no CPU, beyond its peers'.
    starved: float = 0.0
    throttled: str = ""


class Reason(enum.Enum):
    """Where a slow rank's extra time goes. The values are the variants of the cause's advice."""

    LOADER = "loader"
    GC = "gc"
    CODE = "code"
    CPU = "cpu"
    KERNELS = "kernels"
    THROTTLED = "throttled"


class SlowRank(msgspec.Struct, frozen=True):
    """`cost` is the share of the job's time. `detail` is a place in the code, or why a GPU is throttled."""

    cost: float
    reason: Reason
    detail: str = ""
    on_gpu: bool = False
    # Whether a burst of fast rounds found it. Only rounds of the same kind can take that back.
    fast: bool = True
    host: str = ""


@dataclass
class ProfileRound:
    """One request to every node for the samples that its ranks have taken since the last."""

    number: int = 0
    since: float = 0.0
    asked_at: float = 0.0
    # Whether those samples were taken fast, and whether the next will be.
    was_fast: bool = False
    then_fast: bool = False
    # By node, until it has been diagnosed.
    answers: dict[int, tuple[RankProfile, ...]] | None = None
    is_closed: bool = False


@dataclass
class SlowRankSearch:
    """The search for slow ranks during one attempt."""

    # By node, what turns its clock into the job's: the least that its heartbeats have shown.
    offsets: dict[int, float] = field(default_factory=dict)
    # The last seconds of one rank's count of operations, with its node's clock.
    counts: list[tuple[float, int]] = field(default_factory=list)
    # In operations a second, over the last minute or since the last fast round.
    usual_pace: float = 0.0
    # For how many heartbeats the job has been slower than that.
    slower_beats: int = 0

    round: ProfileRound = field(default_factory=ProfileRound)
    # The rounds and the start of the latest burst, and when all so far will have been paid off.
    burst_rounds: int = 0
    burst_began: float = 0.0
    paid_until: float = 0.0
    # By rank: from fast rounds, and from the others.
    suspects: dict[int, Suspect] = field(default_factory=dict)
    routine_suspects: dict[int, Suspect] = field(default_factory=dict)
    # Those that are slow now, and what the user has been told, which every node knows.
    named: dict[int, SlowRank] = field(default_factory=dict)
    announced: dict[int, SlowRank] = field(default_factory=dict)
    warning: Finding | None = None

    @property
    def in_burst(self) -> bool:
        """A burst takes two rounds at least, since one can fall on a checkpoint."""
        return bool(self.suspects) or self.burst_rounds == 1

    def pace(self) -> float | None:
        """Operations a second in the best few seconds of late, which pauses and noise leave alone."""
        spans = itertools.combinations(self.counts, 2)
        paces = [(b - a) / (end - start) for (start, a), (end, b) in spans if end - start > _SHORTEST_SPAN]
        return max(paces, default=None)
