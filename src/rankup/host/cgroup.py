"""The limits on CPU, memory and processes that a job inherits, from cgroups of either version."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Version 1 says "no limit" with a number near 2**63.
_NO_LIMIT = 1 << 60


@dataclass(frozen=True)
class CgroupLimits:
    """The tightest of the cgroup and its parents. None where there is no limit."""

    # In CPUs: the time that the job may use, and how many it may run on if that is not all.
    cpu_quota: float | None = None
    cpu_set: int | None = None
    memory: int | None = None
    # How many more processes and threads may start.
    processes: int | None = None


def read(root: Path = Path("/")) -> CgroupLimits:
    rows = [row.split(":", 2) for row in (root / "proc/self/cgroup").read_text().splitlines()]

    def directories(controller: str) -> Iterator[Path]:
        """In a container the mount may begin below the top, so some of these may not exist."""
        for _, names, path in rows:
            if not names or controller in names.split(","):
                own = PurePosixPath(path.lstrip("/"))
                mount = root / "sys/fs/cgroup" / (controller if names else "")
                yield from (mount / each for each in (own, *own.parents) if ".." not in each.parts)

    quotas = [
        _numbers(each, "cpu.max") or _numbers(each, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for each in directories("cpu")
    ]
    memory = [
        _numbers(each, "memory.max") or _numbers(each, "memory.limit_in_bytes")
        for each in directories("memory")
    ]
    pids = [_numbers(each, "pids.max", "pids.current") for each in directories("pids")]
    allowed = len(os.sched_getaffinity(0))
    return CgroupLimits(
        cpu_quota=min((quota / period for quota, period in filter(None, quotas)), default=None),
        cpu_set=allowed if allowed < (os.cpu_count() or 0) else None,
        memory=min((most for (most,) in filter(None, memory)), default=None),
        processes=min((max(most - now, 0) for most, now in filter(None, pids)), default=None),
    )


def _numbers(directory: Path, *names: str) -> list[int]:
    """Empty if a file is missing, or says that there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (directory / name).read_text().split()]
        if all(0 <= number < _NO_LIMIT for number in numbers):
            return numbers
    return []
