"""What the supervisors of a running job tell each other."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from rankup.job.state import RankSnapshot
from rankup.report import Report

# To the leader.
PULSE, CASUALTY, SIGHTING, ENDED, RESTARTED = "pulse", "casualty", "sighting", "ended", "restarted"
BLIND_SPOT = "blind spot"
# From the leader.
START, SURVEY, NOTE, RECYCLE, VERDICT = "start", "survey", "note", "recycle", "verdict"
FROM_LEADER = {START, SURVEY, NOTE, RECYCLE, VERDICT}


def backend_name(text: str) -> str:
    """`text` if it has the form of a torch backend, such as "gloo" or "cpu:gloo,cuda:nccl"."""
    if not re.fullmatch(r"[\w:,-]{1,100}", text, re.ASCII):
        raise ValueError(f"{text!r} is not the name of a backend")
    return text


@dataclass(frozen=True)
class Start:
    """The port is ready for the job. A node that joins an elastic job later learns the rest here too."""

    one_port: bool
    backend: str | None
    replaces: tuple[str, ...]

    def __post_init__(self) -> None:
        for name in filter(None, (self.backend, *self.replaces)):
            backend_name(name)


@dataclass(frozen=True)
class Pulse:
    """A node's heartbeat, which it sends only while something changes or waits."""

    # Whether a collective has started or ended, and whether a stack or the output has moved.
    collectives: bool
    code: bool = True
    # The longest that any of its ranks has waited in one group, in seconds.
    longest_wait: float = 0.0
    # Whether each of its ranks has an unfinished operation.
    all_pending: bool = False


@dataclass(frozen=True)
class Excerpt:
    source: str
    first_line: int
    text: str


@dataclass(frozen=True)
class Casualty:
    """A process that failed. `rank` is None for the launcher, and for rankup itself when it is signalled."""

    how: Literal["raised", "exited", "vanished", "signalled"]
    host: str
    rank: int | None = None
    # As a shell's, but negative for a signal.
    status: int = 1
    traceback: str = ""
    logs: tuple[Excerpt, ...] = ()
    # Whether the job is certain to end with it, or certain to be restarted.
    fatal: bool = False
    restartable: bool = False
    out_of_memory: bool = False


@dataclass(frozen=True)
class Sighting:
    """One node's answer to a survey."""

    survey: int
    snapshots: tuple[RankSnapshot, ...]


@dataclass(frozen=True)
class Verdict:
    """The end of the job. `signal` is what the ranks that are still running get."""

    report: Report
    status: int
    signal: int = 15

    def __post_init__(self) -> None:
        if not 0 <= self.status < 256 or self.signal not in (1, 2, 3, 15):
            raise ValueError("a verdict has a status or signal that no node gives")
