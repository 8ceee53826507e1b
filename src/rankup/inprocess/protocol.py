"""All that a job's processes and their agent say to each other: variables at the start, messages after it.

A process makes each `Call` on a connection of its own, and waits for the `Reply`. The connection of
`Connect` stays open: on it the agent sends a `Question`, and the rank's watching thread its `Answer`.

The messages are JSON objects, typed for mypy on both sides. The agent also checks them as they arrive.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Union

# The name of the agent's abstract socket.
SOCKET_VARIABLE = "RANKUP_WATCH"
# Set for a launcher that may itself have been given a rank's variables.
LAUNCHER_VARIABLE = "RANKUP_LAUNCHER"
# USED/ALLOWED, where rankup restarts the job and its launcher does not.
RESTARTS_VARIABLE = "RANKUP_RESTARTS"
# OLD:NEW, for a script that has the store's port written in it.
MOVED_PORT_VARIABLE = "RANKUP_MOVED_PORT"
# LEVEL:PATH of NCCL's log. It is also in NCCL's own variables, for programs that are not Python.
NCCL_LOG_VARIABLE = "RANKUP_NCCL_LOG"
# Set while a costly repair may prove needless: the seconds that a rank may wait after `Reconsider`.
PROVISIONAL_REPAIR_VARIABLE = "RANKUP_PROVISIONAL_REPAIR"
# A `CheckpointMode`, where a job can restart.
CHECKPOINTS_VARIABLE = "RANKUP_CHECKPOINTS"
# `rankup run` sets it to the same value for all ranks of a job.
RUN_ID_VARIABLE = "RANKUP_RUN_ID"
# In Ray's workers: where the agent is, as JSON, and the key with which their satellite is let in.
RAY_VARIABLE, RAY_KEY_VARIABLE = "RANKUP_RAY", "RANKUP_RAY_TOKEN"
# A worker must inherit none of these from a driver that has started Ray itself.
RAY_WORKERS_VARIABLES = (
    *(SOCKET_VARIABLE, RAY_VARIABLE, RAY_KEY_VARIABLE),
    *(NCCL_LOG_VARIABLE, PROVISIONAL_REPAIR_VARIABLE, CHECKPOINTS_VARIABLE),
)
# The inference engines that rankup knows, by their packages. The names of their worlds begin so.
ENGINES = ("vllm", "sglang")
# The world of the ranks that the job's launcher has started.
MAIN_WORLD = "main"
# Who decides on a rank's life, if that is neither rankup nor its launcher: Ray, or the rank that it helps.
Owner = Literal["", "ray", "rank"]

# Only say what a restart has resumed; also choose the checkpoint; also save at the fault.
CheckpointMode = Literal["", "report", "recover", "jit"]
# The places of the 64-bit numbers in the memory that `Counting` shares.
PAGE_STEPS, PAGE_MILLISECONDS, PAGE_SAVES_ON_SIGTERM = range(3)


def is_reconsidered(name: str) -> bool:
    """Whether a variable is among those of `Reconsider`: it picks a rank's network or its GPUs."""
    return name.startswith(("NCCL_", "RCCL_", "GLOO_", "FI_", "UCX_")) or name in (
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "CUDA_DEVICE_ORDER",
    )


# What a rank knows of itself.


class Frame(TypedDict):
    file: str
    line: int
    function: str
    # The text of the line, in the innermost frame only.
    source: str


class Heartbeat(TypedDict):
    # The last enqueued and the last completed operation of each group.
    statuses: dict[str, tuple[int, int]]
    # How many operations it has begun, in all groups.
    begun: int
    # These two change when a group's sequence number does, and when the training thread moves.
    numbers: str
    position: str
    # The training thread's innermost frames, the innermost first: file, line and function.
    outline: list[tuple[str, int, str]]
    in_distributed: bool
    # Whether it has made an optimizer, and whether its engine says that it has no request.
    trains: bool
    rests: bool
    # By backend, why its Flight Recorder cannot be read.
    unreadable: dict[str, str]


class Dump(TypedDict):
    """A Flight Recorder's dump. What its fields mean depends on the release in `torch`."""

    torch: str
    pg_status: Any
    entries: list[dict[str, Any]]


class Group(TypedDict):
    ranks: list[int]
    description: str


class Transfer(TypedDict):
    """A send or a receive that a rank is blocked in."""

    operation: str
    group: str
    peer: int


class Handling(TypedDict):
    """An exception that the training thread is cleaning up after, or has caught."""

    traceback: str
    # Whether it has destroyed its process group, or is doing so.
    left_its_group: bool
    counters: list[tuple[str, int]]


class Details(TypedDict, total=False):
    """A rank's recorded operations and its stack. What could not be read is left out."""

    dumps: list[Dump]
    # Stacks, the innermost frame first. The `frames` of a dump's entry is an index into these.
    callers: list[list[tuple[str, int, str]]]
    members: dict[str, Group]
    # The groups whose NCCL communicator is still being built.
    connecting: list[str]
    # The longest timeout of those groups, in seconds.
    connect_timeout: float
    unreadable: dict[str, str]
    # The training thread, and its stack with the innermost frame last.
    thread: int
    frames: list[Frame]
    transfer: Transfer | None
    handling: Handling | None
    time_ns: int


class GroupSamples(TypedDict):
    # The same on all members of the group.
    key: str
    size: int
    # How many operations it had begun at each of the profile's times.
    begun: list[int]


class StackSamples(TypedDict):
    mark: str
    asleep: bool
    # File, line, function and source, the innermost last.
    frames: list[tuple[str, int, str, str]]
    count: int


class Profile(TypedDict):
    """The samples since the last profile. Times are on the monotonic clock, which the agent shares."""

    times: list[float]
    groups: list[GroupSamples]
    stacks: list[StackSamples]
    # The seconds for which the training thread was ready to run, and had no CPU.
    run_delay: float
    # The UUID of its GPU, if it uses one.
    gpu: str
    # Whether it sends and receives, and with whom. `partners` is None until the recorders have been read.
    transfers: bool
    partners: tuple[int, ...] | None


# Calls, from any process of the job.


class Connect(TypedDict):
    """It carries the file to which faulthandler writes."""

    kind: Literal["connect"]


class Hello(TypedDict):
    """Who a process is. It may carry its standard output and error, and the reply their replacements."""

    kind: Literal["hello"]
    rank: int
    world_size: int
    world: str
    owner: Owner
    # Whether it has called init_process_group, or was started by MPI.
    joined: bool
    by_mpi: bool
    parent: int
    thread: int
    # Whether its launcher would start it again.
    restartable: bool


class Reconsider(TypedDict):
    """How a rank stands at its first init_process_group, which may make a provisional repair needless."""

    kind: Literal["reconsider"]
    world: str
    rank: int
    world_size: int
    local_rank: int | None
    # The variables for which `is_reconsidered` holds.
    env: dict[str, str]
    # As the script asked for it. Empty if it named none.
    backend: str
    # An index among its visible devices. None if it has chosen none yet.
    gpu: int | None


class Raised(TypedDict):
    kind: Literal["raised"]
    traceback: str
    # The step counters and loop variables of the user's frames.
    counters: list[tuple[str, int]]
    details: Details


class Caught(TypedDict):
    """A server's worker has given up a request for this exception, and waits for the next."""

    kind: Literal["caught"]
    traceback: str
    counters: list[tuple[str, int]]


class EngineDied(TypedDict):
    """From a server's front end."""

    kind: Literal["engine died"]


class FunctionReturned(TypedDict):
    """The function of a spawned rank or of Ray Train has returned, and the process runs on."""

    kind: Literal["function returned"]


class Goodbye(TypedDict):
    """The job's exit handlers have run."""

    kind: Literal["goodbye"]
    details: Details


class SignalTaken(TypedDict):
    """The job is about to set its own handler for the signal that asks for a stack."""

    kind: Literal["signal taken"]


class Signalling(TypedDict):
    """It is about to send a signal that ends `target`, a process or a process group."""

    kind: Literal["signalling"]
    target: int
    number: int


class SecretSet(TypedDict):
    """The job has set a variable that may hold a secret, which the agent is to keep out of what it tells."""

    kind: Literal["secret set"]
    name: str
    value: str


class Reaped(TypedDict):
    """From a parent: one of its children has failed. `status` is negative for a signal."""

    kind: Literal["reaped"]
    pid: int
    status: int
    # None unless the parent is a launcher.
    local_rank: int | None


class DrivesRay(TypedDict):
    """It is about to call `ray.init`. The reply has the variables for its workers."""

    kind: Literal["drives ray"]


class Arriving(TypedDict):
    """From a Ray worker to its satellite. The reply has the variables for NCCL's log."""

    kind: Literal["arriving"]
    secrets: list[tuple[str, str]]


class LauncherRaised(TypedDict):
    kind: Literal["launcher raised"]
    traceback: str


class BlindSpot(TypedDict):
    """What rankup cannot see or do, as a sentence with no rank or pid in it. It is said once for a `key`."""

    kind: Literal["blind spot"]
    key: str
    text: str


# Calls about the training and its checkpoints.


class Fingerprint(TypedDict):
    """A sample of the weights. Two can be compared if their `shapes` are the same."""

    shapes: int
    values: list[float]


class TrainingState(TypedDict):
    weights: Fingerprint | None
    # By the optimizer's state: 0 if it has none, and None if that holds no count.
    optimizer_steps: int | None


class Counting(TypedDict):
    """It carries a file, in which the rank counts the steps since its training began."""

    kind: Literal["counting"]


class Beginning(TypedDict):
    """From rank 0, before its first step. The reply comes only if the job is to go on."""

    kind: Literal["beginning"]
    state: TrainingState
    # The framework that leads the training, if one does, and its count of steps.
    framework: str
    step: int | None
    # Set if it is not about to step yet, but to save there.
    overwrites: str


class Saving(TypedDict):
    """A rank begins its part of a checkpoint that the script would find and load by itself."""

    kind: Literal["saving"]
    rank: int
    path: str
    # A file that names the newest checkpoint, as DeepSpeed's `latest` does.
    pointer: str


class Saved(TypedDict):
    kind: Literal["saved"]
    rank: int
    path: str
    # Since the training began.
    steps: int
    # From rank 0.
    state: TrainingState | None


class LedgerOpened(TypedDict):
    kind: Literal["ledger opened"]
    path: str


class CheckpointNews(TypedDict):
    """A sentence for the user."""

    kind: Literal["checkpoint news"]
    text: str


class Preempted(TypedDict):
    """A rank has got the scheduler's signal, and will save at the end of a step."""

    kind: Literal["preempted"]
    rank: int
    number: int


class StandingBy(TypedDict):
    """The reply, whenever it comes, is the order to rescue."""

    kind: Literal["standing by"]
    rank: int


class Rescued(TypedDict):
    """One of the two is empty."""

    kind: Literal["rescued"]
    checkpoint: str
    why_not: str


class Leaving(TypedDict):
    """A rank that stands by is about to exit."""

    kind: Literal["leaving"]


class Reply(TypedDict, total=False):
    """Without a key, or without a reply, the caller goes on as it would without rankup."""

    # To `Raised` and `LauncherRaised`: rankup shows the traceback, so the caller need not.
    shown: bool
    # To `Reconsider`, `DrivesRay` and `Arriving`: changes to an environment. None unsets a variable.
    env: dict[str, str | None]
    # To `Signalling` and `Leaving`: a save is in progress or may be ordered, so the caller is to ask again.
    wait: bool


# The agent's questions, and a rank's answers.


class AskHeartbeat(TypedDict):
    kind: Literal["heartbeat"]
    # Whether to take a sample for the next profile too.
    sample: bool


class AskSnapshot(TypedDict):
    kind: Literal["snapshot"]


class AskProfile(TypedDict):
    kind: Literal["profile"]
    # Whether to sample at the fast rate until the next profile.
    fast: bool
    read_recorders: bool


class Watching(TypedDict):
    """Sent unasked, as the first answer. `thread` is the kernel's id of the thread that answers."""

    kind: Literal["watching"]
    thread: int


class Progress(TypedDict):
    """The answer to `AskHeartbeat`, and with `details` to `AskSnapshot`."""

    kind: Literal["progress"]
    heartbeat: Heartbeat
    details: Details | None
    # Whether the signal that asks for a stack still has rankup's handler.
    signal_is_ours: bool


class Fault(TypedDict):
    """In place of `Progress`: rankup's own code in the rank has failed."""

    kind: Literal["fault"]
    traceback: str
    error: str


class Profiled(TypedDict):
    kind: Literal["profiled"]
    # None if it could not be made. Hangs are seen as well without it.
    profile: Profile | None


class WorkerStack(TypedDict):
    """What a DataLoader worker sends to an agent that connects to it."""

    kind: Literal["worker stack"]
    frames: list[Frame]


# A job's Python may be too old for `|` here.
Call = Union[  # noqa: UP007
    Connect,
    Hello,
    Reconsider,
    Raised,
    Caught,
    EngineDied,
    FunctionReturned,
    Goodbye,
    SignalTaken,
    Signalling,
    SecretSet,
    Reaped,
    DrivesRay,
    Arriving,
    LauncherRaised,
    BlindSpot,
    Counting,
    Beginning,
    Saving,
    Saved,
    LedgerOpened,
    CheckpointNews,
    Preempted,
    StandingBy,
    Rescued,
    Leaving,
]
Question = Union[AskHeartbeat, AskSnapshot, AskProfile]  # noqa: UP007
Answer = Union[Watching, Progress, Fault, Profiled]  # noqa: UP007
Message = Union[Call, Reply, Question, Answer, WorkerStack]  # noqa: UP007
