"""The signal that makes faulthandler write the stacks, even while compiled code holds the interpreter.

The job may set any signal's handler at any time. From then on this one is the job's, and is never sent.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import signal
from typing import Any

NUMBER = signal.SIGRTMAX - 7
_handler: int | None = None


def register(fd: int) -> None:
    global _handler
    with contextlib.suppress(ImportError):  # a Python without ctypes
        if is_ours() or _current_handler() is None:
            faulthandler.register(NUMBER, fd)
            _handler = _current_handler()


def unregister() -> None:
    if is_ours():
        faulthandler.unregister(NUMBER)


def is_ours() -> bool:
    return _handler is not None and _current_handler() == _handler


def _current_handler() -> int | None:
    """None for the default. `signal.getsignal` does not see what compiled code has set."""
    sigaction, action = _sigaction()
    sigaction(NUMBER, None, action)
    handler: int | None = action[0]
    return handler


@functools.lru_cache(maxsize=1)
def _sigaction() -> tuple[Any, Any]:
    """The function, and room for a struct sigaction, which begins with the handler."""
    import ctypes

    return ctypes.PyDLL(None).sigaction, (ctypes.c_void_p * 32)()
