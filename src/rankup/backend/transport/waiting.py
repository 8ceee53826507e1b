"""Waits for links: a brief spin, then sleep.

Falling asleep and being woken costs tens of microseconds, and a peer that is running answers sooner. The
spin yields the core each time round, since with more ranks than cores the peer may need this very one. But
yielding to a thread that computes loses a whole time slice, whereas a sleeper is let back in at once. So
after a yield that took long, spins are shorter and do not yield for a while.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

_SPIN_SECONDS = 200e-6
_CONTENDED_SPIN_SECONDS = 30e-6
_SLOW_YIELD_SECONDS = 1e-3
_CONTENDED_SECONDS = 0.05

_contended_until = 0.0


def spin(is_ready: Callable[[], object]) -> bool:
    """Whether something became ready during the spin."""
    global _contended_until
    now = time.monotonic()
    contended = now < _contended_until
    end = now + (_CONTENDED_SPIN_SECONDS if contended else _SPIN_SECONDS)
    while now < end:
        if is_ready():
            return True
        if not contended:
            os.sched_yield()
        before, now = now, time.monotonic()
        if now - before > _SLOW_YIELD_SECONDS:
            _contended_until = now + _CONTENDED_SECONDS
    return False
