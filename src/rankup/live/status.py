"""A running job, as `rankup status` shows it. These are its JSON keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from rankup.report import Finding

RunState = Literal["starting", "running", "stalled", "restarting"]


@dataclass(frozen=True)
class RunIdentity:
    """One `rankup run` process. `id` is the same on all nodes of a job, and empty until they have met."""

    id: str
    program: str
    host: str
    pid: int
    directory: str = ""
    node: int = 0


@dataclass(frozen=True)
class RankStatus:
    """`state` is that of a snapshot, or `starting`, `unresponsive`, or `unknown` if its node is unheard."""

    rank: int
    host: str
    state: str
    function: str = ""
    place: str = ""
    # The call in which it has waited for `waited` seconds. Empty if it is not waiting.
    waits_in: str = ""
    waited: float = 0.0
    collectives: int = 0
    waiting_share: float | None = None
    # Whether its world waits for requests. That is named only where the job has several.
    idle: bool = False
    world: str = ""


@dataclass(frozen=True)
class NodeStatus:
    host: str
    role: str
    contact: str
    node_rank: int | None


@dataclass(frozen=True)
class WaitStatus:
    ranks: tuple[int, ...]
    call: str
    waits_for: tuple[int, ...]


@dataclass(frozen=True)
class JobStatus:
    run: RunIdentity
    state: RunState
    seconds: float = 0.0
    attempt: int = 0
    restarts: int = 0
    max_restarts: int = 0
    collectives_per_second: float = 0.0
    seconds_since_progress: float = 0.0
    # Why it is stalled or restarting.
    reason: Finding | None = None
    waits: tuple[WaitStatus, ...] = ()
    repairs: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    # The failures, stalls and slow ranks that are over.
    earlier: tuple[Finding, ...] = ()
    # What the job is waiting for before it starts, and what cannot be seen of it.
    notes: tuple[str, ...] = ()
    nodes: tuple[NodeStatus, ...] = ()
    ranks: tuple[RankStatus, ...] = ()
    # Whether it is a server that waits for requests.
    idle: bool = False
