"""Whether file systems answer, and how much room they have.

A child asks them. A thread would not do: one that waits for a FUSE server can keep its process from exiting.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

_CACHES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "TORCH_HOME",
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "SCRATCH",
)
_REMOTE = re.compile(r"nfs4?|lustre|gpfs|ceph|beegfs|wekafs|panfs|cifs|smb3|virtiofs|9p|fuse(\..*)?")
_MOST_MOUNTS = 64
# What a mount says when its server has gone, or has evicted this client.
_SERVER_GONE = (errno.ESTALE, errno.ENOTCONN, errno.EIO, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.ETIMEDOUT)


@dataclass(frozen=True)
class Space:
    """Sizes are in bytes. `size` and `inodes` are 0 where the file system keeps no count."""

    device: int
    size: int
    free: int
    inodes: int
    free_inodes: int
    writable: int


@dataclass(frozen=True)
class Directory:
    """With neither `space` nor an `error`, it has not answered in `waited` seconds."""

    path: str
    # Whether the job writes here. The others are mounts, which only have to answer.
    written: bool = True
    space: Space | None = None
    error: int = 0
    waited: float = 0.0

    @property
    def is_silent(self) -> bool:
        return not (self.space or self.error)

    @property
    def has_lost_its_server(self) -> bool:
        return self.error in _SERVER_GONE


def temporary() -> str:
    return os.path.abspath(os.environ.get("TMPDIR") or "/tmp")


def home() -> str:
    return os.path.abspath(os.path.expanduser("~"))


def usual_directories() -> list[str]:
    """Where any job may write. No file system is touched to find them."""
    found = [temporary(), home(), *(os.environ[name] for name in _CACHES if os.environ.get(name))]
    with contextlib.suppress(OSError):
        found.insert(0, os.getcwd())
    return found


def remote_mounts(root: Path = Path("/")) -> list[str]:
    """Those that are mounted now, so that asking wakes no automounter."""
    try:
        rows = [row.split() for row in (root / "proc/self/mounts").read_bytes().splitlines()]
    except OSError:
        return []
    points = (row[1] for row in rows if _REMOTE.fullmatch(os.fsdecode(row[2])))
    plain = (re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), each) for each in points)
    return list(map(os.fsdecode, plain))[:_MOST_MOUNTS]


class StorageQuery:
    """Asks at once, and keeps the answers as they come."""

    def __init__(self, written: Iterable[str], mounts: Sequence[str] = ()) -> None:
        self._written = list(dict.fromkeys(map(os.path.abspath, written)))
        self._paths = list(dict.fromkeys([*self._written, *mounts]))
        self._began, self._output = time.monotonic(), b""
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", str(Path(__file__).with_name("statvfs.py")), *self._paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    def result(self, patience: float) -> tuple[Directory, ...]:
        """Once all have answered, or `patience` seconds after they were asked."""
        assert self._child.stdout
        readable = select.poll()
        readable.register(self._child.stdout, select.POLLIN)
        while self._output.count(b"\n") < len(self._paths):
            if not readable.poll(max(self._began + patience - time.monotonic(), 0) * 1000):
                break
            if not (data := self._child.stdout.read(1 << 16)):
                raise OSError("the child that asks the file systems has died")
            self._output += data
        rows = ([int(word) for word in line.split()] for line in self._output.split(b"\n")[:-1])
        answers = {index: (Space(*space) if space else None, error) for index, error, *space in rows}
        waited = time.monotonic() - self._began
        return tuple(
            Directory(path, path in self._written, *answers.get(index, (None, 0)), waited)
            for index, path in enumerate(self._paths)
        )

    def close(self) -> None:
        self._child.kill()
        # One that waits for a file system may outlive even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.communicate(timeout=0.2)
