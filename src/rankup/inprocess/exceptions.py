"""Hands an exception to the agent, which shows the first one in place of every process's own account."""

from __future__ import annotations

from . import counters, tracebacks
from .rank import this_process


def report(error: BaseException) -> bool:
    """Of a rank. Returns whether the agent will show it, so that this process need not."""
    return this_process.report_exception(tracebacks.of(error), counters.of(error))
