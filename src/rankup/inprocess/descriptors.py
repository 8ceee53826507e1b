"""Descriptors that rankup keeps inside a job, which may close them and use their numbers again."""

from __future__ import annotations

import contextlib
import fcntl
import os

# Programs get the lowest free number, so one of these is seldom used again. Below select()'s limit.
_HIGH = 900


class Kept:
    def __init__(self, fd: int) -> None:
        """Takes `fd` over."""
        with contextlib.suppress(OSError):  # `ulimit -n` may be lower
            high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _HIGH)
            os.close(fd)
            fd = high
        self.fd, self._stat = fd, os.fstat(fd)

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), self._stat)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.fd)
