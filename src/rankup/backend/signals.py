"""Whether a signal handler could call the backend in the middle of the present call.

Python runs a handler in the main thread, between any two bytecodes. Whatever that thread was doing stands
still until the handler returns, so it must be nothing that the handler's own call has to wait for.
"""

from __future__ import annotations

import signal
import threading

# `signal.getsignal` makes an enum of each answer, which takes 20 times as long.
from _signal import getsignal  # type: ignore[import-not-found]

# What schedulers, users and timers send to ask something of a job. Every data loader handles SIGCHLD.
_REQUESTS = [
    int(getattr(signal, f"SIG{name}"))
    for name in ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "CONT", "TSTP", "URG", "XCPU", "PWR")
]

_last_seen: tuple[list[object], bool] = [], False


def may_interrupt() -> bool:
    global _last_seen
    handlers = list(map(getsignal, _REQUESTS))
    seen, handled = _last_seen
    if handlers != seen:
        handled = any(callable(each) and each is not signal.default_int_handler for each in handlers)
        _last_seen = handlers, handled
    return handled and threading.current_thread() is threading.main_thread()
