"""Follows NCCL's traces: after a warning, the thread prints a line for each function that it returns from."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rankup.ingest.lines import Line

_STEP = re.compile(r"NCCL (?:(WARN) |INFO \S+:\d+ (?:\(\w+\) )?-> \d)")
_THREAD = re.compile(r":\d{1,8}:\d{1,8} \[")
_MOST_FRAMES = 24
_MOST_THREADS = 2048


class Traces:
    """The latest trace of each thread. It tells in which transport or phase a general error arose."""

    def __init__(self) -> None:
        self._open: dict[object, list[str]] = {}
        self.begun: Sequence[str] = ()  # the trace that the current line begins

    def observe(self, line: Line) -> list[str]:
        """The trace up to and with `line`, if that is one of its frames."""
        body, self.begun = line.body, ()
        if not ("NCCL WARN" in body or " -> " in body) or not (step := _STEP.search(body, 0, 300)):
            return []
        thread = _THREAD.search(body, 0, 300)
        key = (line.speaker, line.host, thread[0] if thread else "")  # people cut the prefix off
        if step[1] or len(self._open.get(key, ())) >= _MOST_FRAMES:
            self._open.pop(key, None)
        trace = self._open.setdefault(key, [])
        trace.append(body[:300])
        if len(self._open) > _MOST_THREADS:
            del self._open[next(iter(self._open))]
        if step[1]:
            self.begun = trace
        return [] if step[1] else trace
