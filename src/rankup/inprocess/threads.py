"""Reads the frames of other threads without risk to them."""

from __future__ import annotations

import _thread
import sys
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    _collect_if_nearly_due()
    return sys._current_frames()


def current_exception(thread: int) -> BaseException | None:
    """The one that a thread is handling. Before Python 3.10 that cannot be read."""
    if not hasattr(sys, "_current_exceptions"):
        return None
    _collect_if_nearly_due()
    active: Any = sys._current_exceptions().get(thread)
    error: BaseException | None = active[1] if isinstance(active, tuple) else active
    return error


def _collect_if_nearly_due() -> None:
    """So that no garbage is collected inside a call that reads other threads.

    Before 3.11.9, Python 3.11 may collect while that call holds the lock on its list of threads. If a
    `threading.local` is among the garbage, the process hangs for good (python/cpython#106883). So a
    collection that is nearly due is set off first, by more new objects than the call makes.
    """
    [set() for _ in range(_thread._count() + 32)]
