"""The report: what every command concludes, whether from a log, a probe or a live job."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rankup import records
from rankup.errors import UsageError

SCHEMA = 1
HEALTHY = "healthy"

Status = Literal["ok", "repaired", "failed"]
Confidence = Literal["certain", "likely", "possible"]
Outcome = Literal["ok", "warning", "failed", "not checked"]


@dataclass(frozen=True)
class Evidence:
    """One line that supports a finding. `line` counts from 1, and is 0 where `source` is no file."""

    source: str
    line: int
    text: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


@dataclass(frozen=True)
class Remedy:
    """Something to do about a finding. `verified` means that a probe passed with it."""

    summary: str
    env: Mapping[str, str] = field(default_factory=dict)
    verified: bool = False
    applied: bool = False
    kind: Literal["workaround", "fix", "confirm"] = "workaround"
    command: str = ""
    cost: str = ""


@dataclass(frozen=True)
class Finding:
    """One problem. `ranks` are the global ranks at fault, not those that suffered.

    `pairs` are the hosts between which transfers failed. With them, several `hosts` mean that any one of
    these, or the path between, may be at fault. A peer that is known only by its address goes by that.
    """

    cause: str
    confidence: Confidence
    summary: str
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    traceback: str = ""
    pairs: tuple[tuple[str, str], ...] = ()
    # The world in which `ranks` count, where the job has several.
    world: str = ""


@dataclass(frozen=True)
class Noise:
    """An alarming line that can be ignored, and why."""

    evidence: Evidence
    reason: str
    count: int = 1


@dataclass(frozen=True)
class Host:
    """A machine or container. `facts` is for display: versions, GPUs, interfaces, settings."""

    name: str
    facts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Rank:
    """How far one rank got. `step` orders the ranks by progress; `phase` says it in words."""

    rank: int
    host: str = ""
    phase: str = ""
    step: int = 0


@dataclass(frozen=True)
class Link:
    """The transport between two ranks, such as `P2P/IPC`, `SHM` or `NET/Socket`."""

    source: int
    target: int
    transport: str
    broken: bool = False


@dataclass(frozen=True)
class Route:
    """Whether one host could open a connection to another."""

    source: str
    target: str
    outcome: Outcome
    detail: str = ""


@dataclass(frozen=True)
class Stack:
    """The ranks that stand at one place. `frames` has the innermost call last."""

    ranks: tuple[int, ...]
    frames: tuple[str, ...]


@dataclass(frozen=True)
class Check:
    """One test of the preflight. `hosts` is empty when it covers the whole job."""

    name: str
    outcome: Outcome
    detail: str = ""
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measurement:
    """One timed collective, in the units of nccl-tests: bytes, microseconds and GB/s."""

    backend: str
    collective: str
    size: int
    time_us: float
    algbw: float
    busbw: float
    count: int = 0
    dtype: str = "float32"
    wrong: int | None = None


@dataclass(frozen=True)
class Speed:
    """How fast one part is, beside its peers: in GFLOP/s, or for a link in GB/s each way.

    A link between hosts has both in `hosts`. `gpus` has the number of the GPU at each end, if it is on GPUs.
    `peers` is None if the job has no other part of the same hardware. A `slow` one is so in two measurements.
    """

    kind: Literal["cpu", "gpu", "link"]
    hosts: tuple[str, ...]
    value: float
    peers: float | None = None
    slow: bool = False
    gpus: tuple[int, ...] = ()

    @property
    def share(self) -> float:
        """Of its peers' speed."""
        return self.value / self.peers if self.peers else 1.0


@dataclass(frozen=True)
class Period:
    """A stretch of time, in seconds since the job started."""

    start: float
    seconds: float


@dataclass(frozen=True)
class Attempt:
    """One start of the job's ranks, `start` seconds after the job's own.

    `cause` is `healthy` if it finished. `lost_seconds` runs from its last progress to the next attempt's
    first, plus the time of its `steps_lost`, which a later attempt took again. `decision` says what
    rankup did about its failure.
    """

    number: int
    start: float
    seconds: float
    cause: str = HEALTHY
    summary: str = ""
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    lost_seconds: float = 0.0
    decision: str = ""
    # The hosts that it ran on, in order of node rank.
    nodes: tuple[str, ...] = ()
    stalls: tuple[Period, ...] = ()
    # How many steps had been taken when its training began. Both are None where they are not known.
    resumed_step: int | None = None
    steps_lost: int | None = None


@dataclass(frozen=True)
class Waiting:
    """The share of a stretch of time that each rank spent waiting, by rank; None where it is not known."""

    start: float
    seconds: float
    shares: tuple[float | None, ...] = ()


@dataclass(frozen=True)
class Report:
    """`findings` fail the job, or would have without a repair; root cause first. `warnings` do not."""

    command: Literal["run", "check", "explain", "bench", "attach"]
    status: Status
    findings: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    noise: tuple[Noise, ...] = ()
    facts: Mapping[str, str] = field(default_factory=dict)
    hosts: tuple[Host, ...] = ()
    ranks: tuple[Rank, ...] = ()
    links: tuple[Link, ...] = ()
    routes: tuple[Route, ...] = ()
    stacks: tuple[Stack, ...] = ()
    checks: tuple[Check, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    waiting: tuple[Waiting, ...] = ()
    # What `attach` saw of each rank, for `explain` to join with other hosts' reports. Its form is private.
    snapshots: tuple[Mapping[str, Any], ...] = ()
    # Of `run` alone. A scheduler may hide the status, so a batch script reads it here.
    exit_status: int | None = None
    requeue: bool = False
    speeds: tuple[Speed, ...] = ()
    # Under Slurm: the nodes to do without, by the names that --exclude takes.
    exclude: tuple[str, ...] = ()

    @property
    def cause(self) -> str:
        """The id of the root cause, or `healthy`."""
        return self.findings[0].cause if self.findings else HEALTHY

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        fields = json.loads(json.dumps(records.encode(self)))
        return {"schema": SCHEMA, "status": self.status, "cause": self.cause, **fields}

    @classmethod
    def from_dict(cls, data: Any) -> Report:
        """Read the JSON form of this or any earlier release."""
        if not isinstance(data, dict) or type(data.get("schema")) is not int:
            raise UsageError("not a rankup report: it has no schema number")
        if data["schema"] > SCHEMA:
            raise UsageError(f"the report has schema {data['schema']}; upgrade rankup, which reads {SCHEMA}")
        try:
            return records.decode(cls, {"command": "explain", **data})
        except records.RecordError as error:
            raise UsageError(f"not a rankup report: {error}") from None
