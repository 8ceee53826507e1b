"""Follows NCCL's traces: after a warning, the thread prints a line for each function that it returns from."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rankup.ingest.lines import Line

_STEP = re.compile(r"NCCL (?:(WARN) |INFO \S+:\d+ (?:\(\w+\) )?-> \d)")
_THREAD = re.compile(r":\d{1,8}:\d{1,8} \[")
_LAST_ERROR = "Last error:"
# What comes next where NCCL had no warning, and the empty line was lost.
_NO_WARNING = re.compile(
    r"Exception raised from|terminate called|Traceback|Unknown NCCL"
    r"|\[?[WEI]\d{3}|[\w.]+Error:|.*NCCL [A-Z]{4} "
)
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


def repeated_warning(lines: Sequence[Line]) -> str:
    """NCCL's last warning, if the last line is where PyTorch repeats it. That needs no NCCL_DEBUG."""
    if len(lines) < 2:
        return ""
    line, previous = lines[-1], lines[-2]
    if previous.body == _LAST_ERROR and previous.speaker == line.speaker:
        # With no warning, an empty line follows. But a paste may have one after every line.
        spacing = previous.number - lines[-3].number if len(lines) > 2 else 1
        warning = line.body if line.number - previous.number <= max(spacing, 1) else ""
    elif line.body.startswith(_LAST_ERROR) and "nccl" in previous.body:  # newlines were lost
        warning = line.body.removeprefix(_LAST_ERROR).strip()
    else:
        return ""
    return "" if _NO_WARNING.match(warning) else warning
