"""Why a job stands still, as `diagnose.hangs` finds it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from rankup.inprocess.protocol import MAIN_WORLD
from rankup.report import Finding


class HangKind(enum.Enum):
    EXITED = "exited"  # a rank that is waited for has died, or is at the script's end
    MISMATCH = "mismatch"
    GPU_STUCK = "gpu-stuck"
    ABSENT = "absent"  # a rank that is waited for is elsewhere
    UNSEEN = "unseen"  # nothing is known of a rank that is waited for
    CANNOT_TELL = "cannot-tell"
    TRANSPORT = "transport"
    DEADLOCK = "deadlock"
    STANDSTILL = "standstill"  # no rank waits for another


@dataclass(frozen=True)
class Hang:
    kind: HangKind
    finding: Finding
    # Whether the job can never go on, provided that it still stands so in a second round of snapshots.
    fatal: bool = False
    # The same each time the job stalls at the same lines, whatever the step.
    place: str = ""
    # Which form of the cause its advice was fitted to.
    variant: str = ""
    world: str = MAIN_WORLD
