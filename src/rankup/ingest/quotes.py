"""Lines kept as evidence, with their neighbours."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from rankup.ingest.lines import Line
from rankup.report import Evidence

_NEIGHBOURS = 3
_NEIGHBOUR_LENGTH = 300
_STAMP = re.compile(r"(?:\d{4}-|\b[WEIF])(\d\d?)-?(\d\d)[T _](\d\d:\d\d:\d\d(?:[.,]\d+)?)")


@dataclass(slots=True)
class Quote:
    """`position` counts lines, those that were skipped too, so it orders those of one source."""

    line: Line
    position: int
    before: list[str]
    after: list[str]
    trace: Sequence[str] = ()  # of one of NCCL's warnings. It grows as it is read.

    @property
    def time(self) -> str:
        """The line's own time stamp, in a form that sorts; or nothing."""
        stamp = _STAMP.search(self.line.text[:120])
        return f"{stamp[1]:0>2}{stamp[2]} {stamp[3].replace(',', '.')}" if stamp else ""

    def precedes(self, other: Quote) -> bool:
        """Whether it is known to come first, which takes one source."""
        return self.line.source == other.line.source and self.position < other.position

    def evidence(self) -> Evidence:
        """The form that a report holds."""
        line = self.line
        return Evidence(line.source, line.number, line.text, tuple(self.before), tuple(self.after))


class Quoter:
    """Follows the lines, so that the current one can be quoted before the next have been read."""

    def __init__(self) -> None:
        self.position = 0
        self._recent: deque[Line] = deque(maxlen=_NEIGHBOURS + 1)
        self._texts: deque[str] = deque(maxlen=_NEIGHBOURS + 1)  # of those, as neighbours are quoted
        self._waiting: list[Quote] = []

    def advance(self, line: Line) -> None:
        """Make `line` the current one."""
        self.position += 1
        if self._recent:
            last = self._recent[-1]
            if line.after_gap and last.source == line.source:
                self.position += max(line.number - last.number - 1, 0)
            # Blank lines are not read, so a small gap in the numbers still counts as next door.
            if last.source != line.source or not 0 <= line.number - last.number <= _NEIGHBOURS:
                self._recent.clear()
                self._texts.clear()
                self._waiting.clear()
        text = line.text[:_NEIGHBOUR_LENGTH]
        if self._waiting:
            for quote in self._waiting:
                quote.after.append(text)
            if len(self._waiting[0].after) == _NEIGHBOURS:
                del self._waiting[0]
        self._recent.append(line)
        self._texts.append(text)

    @property
    def lines(self) -> Sequence[Line]:
        """The last few, the current one last."""
        return self._recent

    def recent(self) -> list[str]:
        """What the last few lines said, the current one last."""
        return [line.body for line in self._recent]

    def quote(self) -> Quote:
        """The current line."""
        if not self._waiting or self._waiting[-1].position != self.position:
            *before, _ = self._texts
            self._waiting.append(Quote(self._recent[-1], self.position, before, []))
        return self._waiting[-1]
