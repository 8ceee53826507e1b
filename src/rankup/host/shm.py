"""Removes the files that NCCL leaves in /dev/shm when its ranks are killed or crash.

NCCL unlinks a segment once every peer that it expects has attached. For a proxy's pool that may never happen,
and a rank that fills /dev/shm dies of SIGBUS as it makes one. The names are random, and a dead rank cannot be
asked for its own. But whoever makes a segment keeps it open or mapped, so one that nobody holds is of no use
to any job. The subreaper imports this, so it needs the standard library alone.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal

_DIRECTORY, _PREFIX = "/dev/shm", "nccl-"


class Segments:
    """The segments that appear from now on."""

    def __init__(self) -> None:
        self._older = _existing()

    def remove_abandoned(self) -> None:
        for path, _ in _existing() - self._older:
            with contextlib.suppress(OSError):
                _remove_if_abandoned(path)


def _existing() -> set[tuple[str, int]]:
    """Paths with their inodes, since a name can be used again."""
    try:
        with os.scandir(_DIRECTORY) as entries:
            return {(entry.path, entry.inode()) for entry in entries if entry.name.startswith(_PREFIX)}
    except OSError:
        return set()


def _remove_if_abandoned(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        # An empty one may be just being opened by its maker.
        if status.st_uid != os.geteuid() or not status.st_size:
            return
        # If the file is opened meanwhile, the kernel signals us. The default, SIGIO, would be fatal.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        # This fails if any process has it open or mapped, also one in a container that /proc does not show.
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        os.unlink(path)
    finally:
        os.close(fd)
