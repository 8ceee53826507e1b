"""Whether the kernel has just killed a process of the job for memory."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from pathlib import Path

# A process with much memory takes this long from the kill to its end.
_DYING_TIME = 30.0


class OomKills:
    """It counts in the job's cgroup, or else on the whole host. Call `read` every few seconds."""

    def __init__(self, root: Path = Path("/")) -> None:
        own = next((path for path in _cgroup_counters(root) if _count(path) is not None), None)
        self.are_the_jobs = own is not None
        self._path = own or root / "proc/vmstat"
        self._counts: deque[tuple[float, int]] = deque()
        self.read()

    def read(self) -> None:
        now = time.monotonic()
        self._counts.append((now, _count(self._path) or 0))
        # The first stays, until the next is old enough to compare with.
        while len(self._counts) > 1 and self._counts[1][0] <= now - _DYING_TIME:
            self._counts.popleft()

    def have_just_risen(self) -> bool:
        self.read()
        return self._counts[-1][1] > self._counts[0][1]


def _cgroup_counters(root: Path) -> list[Path]:
    """The job's processes share this one's cgroup. The top one of version 2 has no such file."""
    try:
        rows = [row.split(":", 2) for row in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    mount = root / "sys/fs/cgroup"
    version_1 = [path for _, names, path in rows if "memory" in names.split(",") and path != "/"]
    version_2 = [path for _, names, path in rows if not names]
    return [
        *(mount / "memory" / path.lstrip("/") / "memory.oom_control" for path in version_1),
        *(mount / path.lstrip("/") / "memory.events" for path in version_2),
    ]


def _count(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        for row in path.read_text().splitlines():
            if row.startswith("oom_kill "):
                return int(row.split()[1])
    return None
