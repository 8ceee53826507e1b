"""Keeps a script's own output as it would be without rankup: its standard streams, and NCCL's log."""

from __future__ import annotations

import errno
import functools
import os
from typing import Any

from .rank import LAUNCHER_VARIABLE

# Where rankup wants NCCL's log. It is also in NCCL_DEBUG_FILE, for programs that are not Python.
NCCL_LOG_VARIABLE = "RANKUP_NCCL_LOG"
# NCCL ignores case. This spelling tells our value from one that a shell script has exported since.
NCCL_LOG_LEVEL = "Info"
NCCL_LOG_SETTINGS = ("NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS")


def allow_fsync(_: object) -> None:
    """Standard output may have been a file, and is now a pipe that leads to it."""
    for name in ("fsync", "fdatasync"):
        setattr(os, name, _tolerating_pipes(getattr(os, name)))


def _tolerating_pipes(sync: Any) -> Any:
    @functools.wraps(sync)
    def tolerant(fd: Any) -> None:
        try:
            sync(fd)
        except OSError as error:
            number = fd if isinstance(fd, int) else fd.fileno()
            if error.errno != errno.EINVAL or not any(os.path.sameopenfile(number, own) for own in (1, 2)):
                raise

    return tolerant


def yield_nccl_log(_: object) -> None:
    """Show our log settings to NCCL but not to the script, and drop them if it makes any of its own."""
    path = os.environ.get(NCCL_LOG_VARIABLE)
    # A launcher passes os.environ on, to ranks that may not be Python.
    if not path or os.environ.get(LAUNCHER_VARIABLE):
        return
    ours = {"NCCL_DEBUG": NCCL_LOG_LEVEL, "NCCL_DEBUG_FILE": path}
    for name, value in ours.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    if any(name in os.environ for name in NCCL_LOG_SETTINGS):
        return
    # Unlike os.environ, this changes only what compiled code sees.
    putenv = os.putenv
    for name, value in ours.items():
        putenv(name, value)

    @functools.wraps(putenv)
    def putenv_and_yield(name: Any, value: Any) -> None:
        if os.fsdecode(name) in NCCL_LOG_SETTINGS:
            while ours:
                os.unsetenv(ours.popitem()[0])
        putenv(name, value)

    os.putenv = putenv_and_yield
