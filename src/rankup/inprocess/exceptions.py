"""Hands an exception to the agent, which shows the first one in place of every process's own account."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from . import channel, counters, protocol, tracebacks
from .rank import this_process


def report(error: BaseException) -> bool:
    """Of a rank. Returns whether the agent will show it, so that this process need not."""
    return this_process.report_exception(tracebacks.of(error), counters.of(error))


def report_caught(error: BaseException) -> None:
    channel.call(protocol.Caught(kind="caught", traceback=tracebacks.of(error), counters=counters.of(error)))


def when_logged(logger: Any, action: Callable[[str, Exception], None]) -> None:
    """A server catches its exceptions, and logs them. `action` gets the message too."""

    def look(record: Any) -> bool:
        error = sys.exc_info()[1]
        if record.levelname == "ERROR" and isinstance(error, Exception):
            with contextlib.suppress(Exception):
                action(str(record.msg), error)
        return True

    logger.addFilter(look)
