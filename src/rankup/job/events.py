"""All that can happen to a live job: what nodes observe, and what the policy decides.

An `Event` is a fact. An `Action` is a decision, which is recorded and folded like an event, and which the
agents carry out. Both cross the network, so a field is checked here if an agent acts on it.
"""

from __future__ import annotations

import signal
from typing import Literal

import msgspec

from rankup.job.attempts import FailureMark, RasCounts, RootCause, Stall, Waits
from rankup.job.collectives import MOST_RANKS
from rankup.job.failures import ENDING_SIGNALS, USER_SIGNALS, Excerpt, ProcessFailure
from rankup.job.hang import Hang
from rankup.job.nodes import Contact
from rankup.job.profiles import RankProfile, SlowRank, Suspect
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node, backend_name
from rankup.job.state import Preparation
from rankup.job.training import Beginning, LastSave, StepsLost, TornCheckpoint, TrainingState
from rankup.report import Finding, Report, Waiting


class Tagged(msgspec.Struct, frozen=True, tag=True, omit_defaults=True):
    pass


# What a node reports of itself.


class Ready(Tagged, frozen=True):
    """It runs nothing of the job, and can start an attempt unless it is `unfit`."""

    direct: bool = True
    unfit: Finding | None = None


class Prepared(Tagged, frozen=True):
    number: int
    outcome: Preparation


class Heartbeat(Tagged, frozen=True):
    """Sent only while something changes, waits or is idle."""

    # Whether a collective has begun or ended, and whether a stack or the output has moved.
    collectives: bool = False
    code: bool = False
    waits: tuple[Waits, ...] = ()
    # By rank, how many operations it has finished, where that has changed.
    completed: dict[int, int] = msgspec.field(default_factory=dict)
    # The node's monotonic clock, and how many operations its first rank has begun.
    clock: float = 0.0
    begun: int = 0
    # Where Ray has placed the ranks in `completed`.
    ray_hosts: dict[int, str] = msgspec.field(default_factory=dict)


class Placed(Tagged, frozen=True):
    """Its ranks begin here. c10d rendezvous orders the nodes by its own rule, which differs by release."""

    first_rank: int

    def __post_init__(self) -> None:
        if not 0 <= self.first_rank < MOST_RANKS:
            raise ValueError("no job has such a rank")


class Snapshots(Tagged, frozen=True):
    round: int
    ranks: tuple[RankSnapshot, ...]
    # The ends of those of NCCL's logs that hold a recent warning.
    nccl_logs: tuple[Excerpt, ...] = ()
    ras: RasCounts | None = None
    # What has gone wrong with the node's GPUs, ports and disks since the preflight.
    symptoms: tuple[str, ...] = ()


class Profiles(Tagged, frozen=True):
    round: int
    ranks: tuple[RankProfile, ...]


class Failed(Tagged, frozen=True):
    failure: ProcessFailure


RanksAre = Literal["absent", "running", "finished"]


class RanksChanged(Tagged, frozen=True):
    """They are `running` while any lives, and `finished` once all have exited with 0."""

    now: RanksAre


class CommandEnded(Tagged, frozen=True):
    pass


class LauncherRestarted(Tagged, frozen=True):
    pass


class BlindSpot(Tagged, frozen=True):
    text: str
    is_over: bool = False


class Signalled(Tagged, frozen=True):
    """rankup itself got this signal. Or a `rank` did, which will save and exit."""

    number: int
    rank: int | None = None

    def __post_init__(self) -> None:
        if self.number not in (*ENDING_SIGNALS, *USER_SIGNALS):
            raise ValueError("rankup takes no such signal")


class Begins(Tagged, frozen=True):
    """Rank 0 waits for `Begin`."""

    beginning: Beginning


class Saving(Tagged, frozen=True):
    """A rank begins its part of a checkpoint that the script would find and load by itself."""

    rank: int
    path: str
    pointer: str = ""


class Saved(Tagged, frozen=True):
    """`steps` counts from the attempt's first. `state` comes from rank 0."""

    rank: int
    path: str
    steps: int
    state: TrainingState | None = None


class Trained(Tagged, frozen=True):
    """Its ranks are gone. The one that got furthest took so many steps, in so many seconds."""

    steps: int
    seconds: float


class SurvivorsKept(Tagged, frozen=True):
    """After a failure they would have exited, or their launcher would have ended them. They wait to save."""


class RescueEnded(Tagged, frozen=True):
    saved: bool
    text: str


# What the control plane reports of a node.


class Joined(Tagged, frozen=True):
    node: Node


class ContactChanged(Tagged, frozen=True):
    contact: Contact
    unheard_for: float = 0.0
    own_link_down: bool = False


class Woke(Tagged, frozen=True):
    """rankup has stood still, as by SIGSTOP. What it knows is stale until the nodes have been heard again."""

    paused_for: float
    stale_for: float


# What a diagnosis has found. It runs beside the policy, which never depends on its coming.


class HangDiagnosed(Tagged, frozen=True):
    """`hang` is None if no rank is left."""

    round: int
    hang: Hang | None = None
    fingerprint: int = 0
    raised: bool = False


class FailuresDiagnosed(Tagged, frozen=True):
    """`root_cause` is None if the diagnosis has raised."""

    number: int
    root_cause: RootCause | None = None


class ProfilesDiagnosed(Tagged, frozen=True):
    """`named` has all the ranks that are slow now, and `warning` is about them."""

    round: int
    suspects: dict[int, Suspect]
    named: dict[int, SlowRank]
    warning: Finding | None = None
    waiting: Waiting | None = None


# What the policy decides. A `note` is printed on every node that carries the action out.


class Prepare(Tagged, frozen=True):
    """These nodes, in order of node rank, make the next attempt. With `check` they run the preflight."""

    number: int
    members: tuple[int, ...]
    check: bool
    # The members that not every node knows from the rendezvous.
    late: dict[int, Node] = msgspec.field(default_factory=dict)
    # The members that the job could do without, so that it is not slowed down for their sake.
    replaceable: tuple[int, ...] = ()
    note: str = ""


class Start(Tagged, frozen=True):
    attempt: int
    restarts: int
    max_restarts: int
    # Whether another attempt can follow, and whether the store is then reached through the master port.
    restartable: bool
    forwarded: bool
    plan: Preparation
    # What rankup does about checkpoints. All ranks must do the same, so this is node 0's to say.
    checkpoints: Literal["", "report", "recover", "jit"] = ""
    torn: tuple[TornCheckpoint, ...] = ()

    def __post_init__(self) -> None:
        for name in filter(None, (self.plan.backend, *self.plan.replaces)):
            backend_name(name)
        if not 0 <= self.plan.store_port < 65536:
            raise ValueError("there is no such port")


class Begin(Tagged, frozen=True):
    """Rank 0 may go on: to train from `step`, or only to save."""

    step: int | None = None
    lost: StepsLost | None = None
    note: str = ""
    trains: bool = True


class TakeSnapshots(Tagged, frozen=True):
    round: int
    min_wait: float = 0.0
    early: bool = False
    nccl_logs: bool = False
    # RAS answers for the whole job, so only the node that decides asks it.
    ras: bool = False


class CloseRound(Tagged, frozen=True):
    """Of snapshots. It is diagnosed unless nodes are `missing`: part of the ranks would blame the rest."""

    missing: tuple[int, ...] = ()


class DiagnoseFailures(Tagged, frozen=True):
    number: int


class Stalled(Tagged, frozen=True):
    """`note` is empty at a place where the job has stalled before."""

    stall: Stall
    key: str
    note: str = ""


class Resumed(Tagged, frozen=True):
    pass


class CollectProfiles(Tagged, frozen=True):
    """Ends a round of samples, and starts the next."""

    round: int
    then_fast: bool = False
    read_recorders: bool = False


class DiagnoseProfiles(Tagged, frozen=True):
    """Closes a round of profiles."""


class WarnSlow(Tagged, frozen=True):
    """`slow` has all the ranks that are slow now."""

    slow: dict[int, SlowRank]
    finding: Finding
    note: str


class ClearSlow(Tagged, frozen=True):
    """Ranks that were said to be slow no longer are."""

    ranks: tuple[int, ...]
    note: str


class Note(Tagged, frozen=True):
    """With a `key`, it is said once."""

    note: str
    key: str = ""


class NoteContact(Tagged, frozen=True):
    """These nodes are out of reach, or back. That is said on this node alone."""

    nodes: tuple[int, ...]
    missed: bool
    note: str


class ShowFailure(Tagged, frozen=True):
    """A failure that does not end the attempt is still shown, since its traceback was held back."""

    finding: Finding
    note: str


class FailAttempt(Tagged, frozen=True):
    """The attempt cannot go on, for a reason that is no failed process."""

    finding: Finding


class KillRanks(Tagged, frozen=True):
    """So that a launcher which restarts its ranks by itself does so, or Ray those of one `world`."""

    finding: Finding | None
    world: str = ""
    note: str = ""


class Exclude(Tagged, frozen=True):
    nodes: tuple[int, ...]
    finding: Finding
    lost: bool = False
    note: str = ""


class Readmit(Tagged, frozen=True):
    """A node that was lost is to wait for a place, as one that comes late does."""

    node: int
    note: str


class Hold(Tagged, frozen=True):
    """This node keeps its processes still."""

    note: str


class Release(Tagged, frozen=True):
    note: str


class ExpectRestart(Tagged, frozen=True):
    """This attempt is likely to follow soon, so the nodes load what it and its preflight need."""

    attempt: int
    key: str


class Restart(Tagged, frozen=True):
    """End the attempt, so that another can follow. `report` is that attempt's, with its entry."""

    report: Report
    status: int
    mark: FailureMark | None
    recheck: bool
    note: str
    # These will hear of it late, when the next attempt may be running.
    cut_off: tuple[int, ...] = ()
    last_save: LastSave = LastSave()

    def __post_init__(self) -> None:
        if len(self.report.attempts) != 1 or not 0 <= self.status < 256:
            raise ValueError("a restart ends one attempt, with an exit status")


class Finish(Tagged, frozen=True):
    """The end of the job. `signal` is what the ranks that are still running get."""

    report: Report
    status: int
    signal: int = int(signal.SIGTERM)
    note: str = ""
    last_save: LastSave = LastSave()

    def __post_init__(self) -> None:
        if not 0 <= self.status < 256 or self.signal not in ENDING_SIGNALS:
            raise ValueError("a job does not end with such a status or signal")


class Withdraw(Tagged, frozen=True):
    """Node 0 decides no more."""


TrainingEvent = Begins | Saving | Saved | Trained | RescueEnded
NodeEvent = (
    Ready
    | Prepared
    | Heartbeat
    | Placed
    | Snapshots
    | Profiles
    | Failed
    | RanksChanged
    | CommandEnded
    | LauncherRestarted
    | BlindSpot
    | Signalled
    | TrainingEvent
    | SurvivorsKept
)
Diagnosis = HangDiagnosed | FailuresDiagnosed | ProfilesDiagnosed
Event = NodeEvent | Joined | ContactChanged | Woke | Diagnosis
# Node 0 sends these to the other nodes. The rest of its actions stay with it.
SharedAction = (
    Prepare
    | Start
    | Begin
    | TakeSnapshots
    | Stalled
    | Resumed
    | CollectProfiles
    | WarnSlow
    | ClearSlow
    | Note
    | ShowFailure
    | KillRanks
    | Exclude
    | Readmit
    | ExpectRestart
    | Restart
    | Finish
    | Withdraw
)
# Of node 0's own events, the others hear these.
SharedEvent = Placed | RanksChanged
Action = (
    SharedAction
    | CloseRound
    | DiagnoseFailures
    | DiagnoseProfiles
    | NoteContact
    | FailAttempt
    | Hold
    | Release
)


class Entry(msgspec.Struct, frozen=True):
    """`node` is whom an event is about, or who decided an action. `at` is seconds into the job."""

    at: float
    node: int
    what: Event | Action
