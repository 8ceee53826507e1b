"""The logs that NCCL writes into the run directory, one for each process. All but `env` may block."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from pathlib import Path

from rankup.inprocess.protocol import NCCL_LOG_VARIABLE
from rankup.job.failures import Excerpt

_PART_LIMIT, _TAIL_LIMIT = 4 << 20, 16 << 10
_MOST_SIZES = 1024
_NAME = re.compile(r"nccl\..*\.(\d+)\.log")
_WARNING = re.compile("NCCL (WARN|ATTN)")


def level(root: Path = Path("/")) -> str:
    """NCCL ignores case. This spelling tells our value from one that a shell script has exported since."""
    # RCCL 2.27 writes three lines of INFO for each collective. An AMD GPU beside NVIDIA's drives a screen.
    on_rocm = (root / "dev/kfd").exists() and not (root / "dev/nvidiactl").exists()
    return "Warn" if on_rocm else "Info"


class NcclLogs:
    """A line's age is told from the sizes that its file has had, since only some releases write times."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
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

    def measure_and_trim(self) -> None:
        """Call it every few seconds. NCCL writes on at its old offset, so a cut leaves a hole."""
        for _, path in self._files():
            with contextlib.suppress(OSError):
                stat, sizes = path.stat(), self._sizes.setdefault(path.name, deque(maxlen=_MOST_SIZES))
                if not sizes or stat.st_size > sizes[-1][1]:
                    sizes.append((time.monotonic(), stat.st_size))
                if stat.st_blocks * 512 > 3 * _PART_LIMIT:
                    os.truncate(path, _PART_LIMIT)

    def close_holes(self) -> None:
        """Once NCCL has finished. A long log keeps its start and its end."""
        for _, path in self._files():
            with contextlib.suppress(OSError):
                if path.stat().st_size > 2 * _PART_LIMIT:
                    with path.open("r+b") as log:
                        log.seek(-_PART_LIMIT, os.SEEK_END)
                        end = log.read().lstrip(b"\0")
                        log.seek(_PART_LIMIT)
                        log.write(b"\n" + end)
                        log.truncate()

    def _files(self) -> list[tuple[int, Path]]:
        try:
            paths = list(self._directory.iterdir()) if self._directory else []
        except OSError:
            return []
        return [(int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name))]
