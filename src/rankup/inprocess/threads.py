"""Reads the frames of other threads without risk to them."""

from __future__ import annotations

import _thread
import sys
from types import FrameType


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with no garbage collection inside.

    Before 3.11.9, Python 3.11 may collect while that call holds the lock on its list of threads. If a
    `threading.local` is among the garbage, the process hangs for good (python/cpython#106883). So a
    collection that is nearly due is set off first, by more new objects than the call makes.
    """
    [set() for _ in range(_thread._count() + 32)]
    return sys._current_frames()
