"""The coordinator's way to `diagnose.live`, which is imported on first use: a healthy job never needs it.

These functions are pure, but may read logs, so they do not belong on the agent's loop.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Sequence

from rankup.job.failures import Excerpt, ProcessFailure, exit_status
from rankup.job.hang import Hang
from rankup.job.spec import Node
from rankup.job.state import JobState
from rankup.report import Finding


def first_failure(failures: Sequence[ProcessFailure]) -> ProcessFailure | None:
    """The earliest failure that is no echo of another. `failures` are in order of arrival."""
    if not failures:
        return None
    from rankup.diagnose import live

    return live.first_failure(failures)


def root_cause(
    failures: Sequence[ProcessFailure],
    job: JobState,
    stall: Finding | None,
    nccl_logs: Sequence[Excerpt] = (),
) -> tuple[Finding, int]:
    """The root cause and the job's exit status. `stall` is why the job stood still before, if it did."""
    from rankup.diagnose import live

    finding, failure = live.root_cause(failures, job, stall, nccl_logs)
    return finding, exit_status(failure.status)


def stall(
    seen: JobState,
    min_wait: float,
    nodes: Iterable[Node],
    nccl_logs: Sequence[Excerpt] = (),
    ras_lines: Sequence[str] = (),
) -> Hang | None:
    """Why the ranks that were `seen` stand still."""
    from rankup.diagnose import live

    return live.stall(seen, min_wait, nodes, nccl_logs, ras_lines)


def fingerprint(failure: ProcessFailure) -> str:
    """The same for the same exception at the same place, whatever its message."""
    frames = re.findall(r'^  File ".*", line \d+', failure.traceback, re.MULTILINE)
    kind = failure.exception.partition(":")[0] if failure.how == "raised" else failure.status
    return hashlib.sha256(repr((kind, frames)).encode(errors="replace")).hexdigest()[:16]
