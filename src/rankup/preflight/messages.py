"""What node 0 asks of the nodes in a preflight, and their replies. Each is checked as it is decoded."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, Literal

from rankup.host.health import MachineHealth
from rankup.host.survey import Survey
from rankup.preflight.changes import Changes
from rankup.probe.messages import Stage
from rankup.report import Link, Report

Step = Literal[
    "survey",
    "import",
    "runtime",
    "bundled_nccl",
    "use_bundled_nccl",
    "init_alone",
    "can_swap",
    "listen",
    "dial",
    "start",
    "poll",
    "order",
    "stop",
    "read_devices",
    "directories",
    "say",
    "finish",
]
# "other" is one that cannot be probed, such as MPI.
Backend = Literal["nccl", "gloo", "rankup", "other"]


@dataclass(frozen=True)
class ScriptSettings:
    """What a script has set for one rank by the time it calls init_process_group. None unsets a variable."""

    env: dict[str, str | None] = field(default_factory=dict)
    gpu: int | None = None

    def __bool__(self) -> bool:
        return bool(self.env) or self.gpu is not None


@dataclass(frozen=True)
class PreflightRequest:
    step: Step
    argument: Any = None


@dataclass(frozen=True)
class PreflightReply:
    value: Any = None
    error: str = ""


@dataclass(frozen=True)
class SurveyReply:
    """`uplink` is the address by which the node reaches the others. `software` changes with its libraries."""

    survey: Survey
    uplink: str = ""
    software: str = ""
    fix: bool = False
    probe_torch: bool = False
    backend_path: str = ""
    # Where other nodes reach this one's probe store, if not through the master port.
    store_port: int = 0
    health: MachineHealth = field(default_factory=MachineHealth)


@dataclass(frozen=True)
class Listener:
    """`greeting` is what it says first, so that a caller knows that it has not reached a stranger."""

    address: str
    port: int
    greeting: str


@dataclass(frozen=True)
class DialRequest:
    listeners: tuple[Listener, ...]
    second_try: bool = False


class DialResult(enum.Enum):
    OK = "ok"
    TIMEOUT = "timeout"
    REFUSED = "refused"
    NO_ROUTE = "no_route"
    # Something answered that is not the job's own listener.
    STRANGER = "stranger"
    # The connection opened, and then the first large packet was lost.
    STALL = "stall"


@dataclass(frozen=True)
class Dial:
    """How one connection went. After a stall, `carries` is a packet size that did get through, if one did."""

    result: DialResult
    carries: int = 0

    @property
    def passed(self) -> bool:
        return self.result is DialResult.OK

    @property
    def stalled(self) -> bool:
        return self.result is DialResult.STALL

    @property
    def blocked(self) -> bool:
        return not (self.passed or self.stalled)


@dataclass(frozen=True)
class Trial:
    """`first_gpu` is None on the CPU. With `alone` each rank is a world of its own.

    `world` has the ranks that this node's ranks run with, where those are not all. If empty, it sits out.
    """

    number: int
    backend: Backend
    changes: Changes
    first_gpu: int | None = None
    relay: bool = False
    alone: bool = False
    world: tuple[int, ...] | None = None
    store_port: int = 0
    diagnose: bool = False
    # The ranks wait for each `Order`, in place of the collectives.
    timed: bool = False


@dataclass(frozen=True)
class Order:
    """For a timed rank: name its GPU, time a product from a `core` or a link to a `peer`, or keep busy."""

    kind: Literal["model", "cpu", "gpu", "link", "load"]
    peer: int = 0
    core: int = 0
    with_waits: bool = True


@dataclass(frozen=True)
class RankResult:
    """`log` is filled for a few ranks of a trial that did not pass. `size` bytes took `seconds` to reduce.

    `operation` is the last that the rank began.
    """

    rank: int
    stage: Stage
    error: str = ""
    operation: str = "all-reduce"
    wrong: int = 0
    size: int = 0
    seconds: float = 0.0
    links: tuple[Link, ...] = ()
    log: tuple[str, ...] = ()


@dataclass(frozen=True)
class PreflightDecision:
    """`changes` has an entry for each node. `replaces` are the backends that ours replaces.

    `provisional` means that a script's own settings could make the repairs needless, or undo them.
    `conclusive` means that the trials have shown what the job needs, or that the user has forbidden it.
    """

    report: Report
    changes: tuple[Changes, ...] = ()
    replaces: tuple[Backend, ...] = ()
    one_port: bool = False
    announcements: tuple[str, ...] = ()
    provisional: bool = False
    conclusive: bool = False
