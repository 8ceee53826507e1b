"""NCCL: it logs to the run directory, until the script asks for a log of its own."""

from __future__ import annotations

import functools
import os
from typing import Any

from ..protocol import LAUNCHER_VARIABLE, NCCL_LOG_VARIABLE

LOG_SETTINGS = ("NCCL_DEBUG", "NCCL_DEBUG_FILE", "NCCL_DEBUG_SUBSYS")


def yield_nccl_log(_: object) -> None:
    """Show our log settings to NCCL but not to the script, and drop them if it makes any of its own."""
    level, _, path = os.environ.get(NCCL_LOG_VARIABLE, "").partition(":")
    # A launcher passes os.environ on, to ranks that may not be Python.
    if not path or os.environ.get(LAUNCHER_VARIABLE):
        return
    ours = {"NCCL_DEBUG": level, "NCCL_DEBUG_FILE": path}
    for name, value in ours.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    if any(name in os.environ for name in LOG_SETTINGS):
        return
    # Unlike os.environ, this changes only what compiled code sees.
    putenv = os.putenv
    for name, value in ours.items():
        putenv(name, value)

    @functools.wraps(putenv)
    def putenv_and_yield(name: Any, value: Any) -> None:
        if os.fsdecode(name) in LOG_SETTINGS:
            while ours:
                os.unsetenv(ours.popitem()[0])
        putenv(name, value)

    os.putenv = putenv_and_yield
