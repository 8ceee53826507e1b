"""Hands an exception to the agent, which shows the first one in place of every process's own account."""

from __future__ import annotations

import os

from . import counters
from .rank import this_process

_TRACEBACK_LIMIT = 12_000
_HERE = os.path.dirname(__file__)


def report(error: BaseException) -> bool:
    """Of a rank. Returns whether the agent will show it, so that this process need not."""
    return this_process.report_exception(traceback_of(error), counters.of(error))


def traceback_of(error: BaseException) -> str:
    """As Python would print it without rankup."""
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{_HERE}'))
    if len(text) > _TRACEBACK_LIMIT:
        text = f"{text[: _TRACEBACK_LIMIT // 2]}\n  [...]\n{text[-_TRACEBACK_LIMIT // 2 :]}"
    return text
