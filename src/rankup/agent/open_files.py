"""The files that a job's processes have open, from /proc alone: this never touches their file systems."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

_NO_FILES = ("/proc/", "/sys/", "/memfd:")
# In bytes. Less is sent in no time, and may only be a line of a log.
BULK = 64 << 10


@dataclass(frozen=True)
class OpenFile:
    pid: int
    fd: int
    path: str
    position: int
    flags: int

    @property
    def is_written(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def appends(self) -> bool:
        return bool(self.flags & os.O_APPEND)

    @property
    def link(self) -> str:
        """It leads to the file from any mount namespace, and after a rename."""
        return f"/proc/{self.pid}/fd/{self.fd}"


def of(pid: int) -> Iterator[OpenFile]:
    try:
        numbers = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return
    for number in numbers:
        try:
            path = os.readlink(f"/proc/{pid}/fd/{number}")
        except OSError:
            continue
        if _is_a_file(path) and (info := _fields(f"/proc/{pid}/fdinfo/{number}")):
            yield OpenFile(pid, int(number), path, int(info[b"pos"]), int(info[b"flags"], 8))


def bytes_moved(pid: int) -> tuple[int, int]:
    """How much a process has read and written, of files, pipes and TLS connections."""
    counts = _fields(f"/proc/{pid}/io")
    return int(counts.get(b"rchar", 0)), int(counts.get(b"wchar", 0))


def read(pid: int, name: str) -> bytes:
    """Empty if the process is gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def _is_a_file(path: str) -> bool:
    is_a_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
    return path.startswith("/") and not (
        is_a_device or path.startswith(_NO_FILES) or path.endswith(" (deleted)")
    )


def _fields(path: str) -> dict[bytes, bytes]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return dict(row.partition(b":")[::2] for row in file.read().splitlines())
    return {}
