"""Removes the files that NCCL leaves in /dev/shm when its ranks are killed.

NCCL unlinks a segment once every peer that it expects has attached. For a proxy's pool that may never
happen, and from 2.22 nothing else unlinks it while the communicator lives. The names are random, so a file
is known to be ours only by one of our processes holding it. The subreaper imports this, so it needs the
standard library alone.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from rankup.host import processes

_DIRECTORY, _PREFIX = "/dev/shm", "nccl-"

# A path and its inode, since a name can be used again.
Segment = tuple[str, int]


class Segments:
    """The segments of the processes below `ancestor`. Make it before they start."""

    def __init__(self, ancestor: int) -> None:
        self._ancestor = ancestor
        self._seen = self._settled = _existing()
        self._ours: set[Segment] = set()

    def look(self) -> None:
        """Call this often, since a rank may die at any time. It reads /proc only when a file is new."""
        existing = _existing()
        self._ours &= existing
        # Each gets two looks, since its name appears a moment before its maker's descriptor does.
        if new := existing - self._settled - self._ours:
            self._ours |= _held(new, processes.descendants(self._ancestor))
        self._settled, self._seen = self._seen, existing

    def remove(self) -> None:
        """Call this once the processes are dead. A file that any other still holds is left to it."""
        if left := self._ours & _existing():
            for path, _ in left - _held(left, processes.every()):
                with contextlib.suppress(OSError):
                    os.unlink(path)


def _existing() -> set[Segment]:
    try:
        with os.scandir(os.path.realpath(_DIRECTORY)) as entries:
            return {(entry.path, entry.inode()) for entry in entries if entry.name.startswith(_PREFIX)}
    except OSError:
        return set()


def _held(segments: set[Segment], pids: Iterable[int]) -> set[Segment]:
    held: set[Segment] = set()
    for pid in pids:
        # Descriptors first: older releases close theirs once the file is mapped.
        held |= segments & (_opened(pid) | _mapped(pid))
    return held


def _opened(pid: int) -> set[Segment]:
    opened = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if f"/{_PREFIX}" in (path := os.readlink(f"/proc/{pid}/fd/{fd}")):
                    opened.add((path, os.stat(f"/proc/{pid}/fd/{fd}").st_ino))
    return opened


def _mapped(pid: int) -> set[Segment]:
    try:
        with open(f"/proc/{pid}/maps", errors="replace") as maps:
            rows = [row.split(maxsplit=5) for row in maps if f"/{_PREFIX}" in row]
    except OSError:
        return set()
    return {(row[5].rstrip("\n"), int(row[4])) for row in rows}
