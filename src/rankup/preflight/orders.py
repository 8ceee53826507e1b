"""What node 0 and the agents say to each other. Every record is checked as it is decoded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from rankup.host.libnccl import Library
from rankup.host.survey import Survey
from rankup.preflight.changes import Changes
from rankup.report import Link, Report

Step = Literal[
    "survey",
    "import",
    "runtime",
    "init alone",
    "can swap",
    "listen",
    "dial",
    "start",
    "poll",
    "stop",
    "say",
    "finish",
]
# "other" is one that cannot be probed, such as MPI.
Backend = Literal["nccl", "gloo", "rankup", "other"]
# A probe rank's stages, in order.
Stage = Literal["store", "device", "init", "all-reduce", "done"]
STAGES: tuple[Stage, ...] = ("store", "device", "init", "all-reduce", "done")


@dataclass(frozen=True)
class Order:
    step: Step
    argument: Any = None


@dataclass(frozen=True)
class Answer:
    value: Any = None
    error: str = ""


@dataclass(frozen=True)
class Introduction:
    """`uplink` is the address by which the node reaches the others. `software` changes with its libraries."""

    survey: Survey
    uplink: str = ""
    software: str = ""
    fix: bool = False
    probe_torch: bool = False


@dataclass(frozen=True)
class Runtime:
    """What the job's interpreter really loaded. `built_for_nccl` is the release that torch was built with."""

    python: str = ""
    torch: str = ""
    cuda: str = ""
    other_accelerator: bool = False
    nccl: Library | None = None
    built_for_nccl: str = ""


@dataclass(frozen=True)
class Listener:
    """`greeting` is what it says first, so that a caller knows that it has not reached a stranger."""

    address: str
    port: int
    greeting: str


@dataclass(frozen=True)
class Calls:
    listeners: tuple[Listener, ...]
    second_try: bool = False


@dataclass(frozen=True)
class Call:
    """How a call ended. For `stalls`, `carries` is a packet size that did get through, if one did."""

    result: Literal["ok", "times out", "is refused", "has no route", "reaches a stranger", "stalls"]
    carries: int = 0


@dataclass(frozen=True)
class Trial:
    """`first_gpu` is None on the CPU. With `alone` each rank is a world of its own."""

    number: int
    backend: Backend
    changes: Changes
    first_gpu: int | None = None
    relay: bool = False
    alone: bool = False
    diagnose: bool = False


@dataclass(frozen=True)
class Progress:
    """A node's ranks in a trial: the `stage` of the slowest, and a count that grows while any gets on."""

    stage: Stage
    activity: int = 0
    failed: bool = False


@dataclass(frozen=True)
class RankResult:
    """`log` is filled for a few ranks of a trial that did not pass. `size` bytes took `seconds` to reduce."""

    rank: int
    stage: Stage
    error: str = ""
    wrong: int = 0
    size: int = 0
    seconds: float = 0.0
    links: tuple[Link, ...] = ()
    log: tuple[str, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """`changes` has an entry for each node. `replaces` are the backends that give way to ours."""

    report: Report
    changes: tuple[Changes, ...] = ()
    replaces: tuple[Backend, ...] = ()
    one_port: bool = False
    announcements: tuple[str, ...] = ()
