"""The one path by which rankup stops a job's processes."""

from __future__ import annotations

import enum


class StopReason(enum.Enum):
    JOB_ENDS = enum.auto()
    # Another attempt is waiting.
    RESTART = enum.auto()
    # Only the ranks go, so that their launcher starts them again.
    LAUNCHER_RESTARTS = enum.auto()
    # A launcher that stood by, and never got its orders.
    UNUSED = enum.auto()
