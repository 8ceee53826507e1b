"""The logs that NCCL writes, one for each process.

NCCL writes from the job's own threads, so it gets a local directory, and the run directory gets copies.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rankup.inprocess.protocol import NCCL_LOG_VARIABLE
from rankup.job.failures import Excerpt

_PART_LIMIT, _TAIL_LIMIT = 4 << 20, 16 << 10
_MOST_SIZES, _TRIM_EVERY = 1024, 2.0
_NAME = re.compile(r"nccl\..*\.(\d+)\.log")
_WARNING = re.compile("NCCL (WARN|ATTN)")


def level(root: Path = Path("/")) -> str:
    """NCCL ignores case. This spelling tells our value from one that a shell script has exported since."""
    # RCCL 2.27 writes three lines of INFO for each collective. An AMD GPU beside NVIDIA's drives a screen.
    on_rocm = (root / "dev/kfd").exists() and not (root / "dev/nvidiactl").exists()
    return "Warn" if on_rocm else "Info"


class NcclLogs:
    """A line's age is told from the sizes that its file has had, since only some releases write times."""

    def __init__(self, directory: Path | None, copy: Callable[[str, bytes], None] = lambda *_: None) -> None:
        """`copy` gets what is new in a log, with that log's name."""
        self._directory, self._copy = directory, copy
        self._copied: dict[str, int] = {}
        self._lock = threading.Lock()
        # For each file, the sizes that it has had, each with a time by which it had been reached.
        self._sizes: dict[str, deque[tuple[float, int]]] = {}

    def env(self, level: str) -> dict[str, str]:
        if not self._directory:
            return {}
        path = f"{str(self._directory).replace('%', '%%')}/nccl.%h.%p.log"
        return {"NCCL_DEBUG": level, "NCCL_DEBUG_FILE": path, NCCL_LOG_VARIABLE: f"{level}:{path}"}

    def pids(self) -> list[int]:
        return sorted({pid for pid, _ in self._files()})

    def excerpts_of(self, pid: int, since: float = 0.0) -> tuple[Excerpt, ...]:
        """The end of one process's log, if it holds a warning. What is older than `since` is left out."""
        for path in (path for owner, path in self._files() if owner == pid):
            old = max((size for at, size in list(self._sizes.get(path.name, ())) if at <= since), default=0)
            with contextlib.suppress(OSError), path.open("rb") as log:
                start = max(log.seek(0, os.SEEK_END) - _TAIL_LIMIT, old)
                log.seek(start)
                text = log.read(_TAIL_LIMIT).decode(errors="replace")
                if _WARNING.search(text):
                    log.seek(0)
                    return (Excerpt(path.name, log.read(min(start, 2 * _PART_LIMIT)).count(b"\n") + 1, text),)
        return ()

    async def keep_trimmed(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_EVERY)
            await asyncio.to_thread(self.measure_and_trim)

    def measure_and_trim(self) -> None:
        """NCCL writes on at its old offset, so a cut leaves a hole."""
        for _, path in self._files():
            with self._lock, contextlib.suppress(OSError):
                stat, sizes = path.stat(), self._sizes.setdefault(path.name, deque(maxlen=_MOST_SIZES))
                if not sizes or stat.st_size > sizes[-1][1]:
                    sizes.append((time.monotonic(), stat.st_size))
                self._copy_news(path, stat.st_size)
                if stat.st_blocks * 512 > 3 * _PART_LIMIT:
                    os.truncate(path, _PART_LIMIT)

    def close(self) -> None:
        """Once NCCL has finished."""
        self.measure_and_trim()
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _copy_news(self, path: Path, size: int) -> None:
        copied = self._copied.get(path.name, 0)
        # NCCL empties the file if a process loads it anew.
        if size < min(copied, _PART_LIMIT):
            copied = 0
        if size > copied:
            with path.open("rb") as log:
                # Of a flood, only the end.
                start = log.seek(max(copied, size - _PART_LIMIT))
                data = log.read(size - start)
            self._copied[path.name] = start + len(data)
            self._copy(path.stem, data.replace(b"\0", b""))

    def _files(self) -> list[tuple[int, Path]]:
        try:
            paths = list(self._directory.iterdir()) if self._directory else []
        except OSError:
            return []
        return [(int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))]
