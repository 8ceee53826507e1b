"""Finds a few of the job's steps among the lines that skimming leaves out.

Whether an error ended the job depends on what followed it, and most of that is never read.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from rankup.ingest.spans import Span

_WINDOW = 4096  # bytes. Each lies twice as far into a gap as the last.
_SHORTEST_GAP = 1024
_STEPS_PER_GAP = 6
_MOST_WINDOWS = 10_000  # in all the logs of a job


class Gaps:
    """`work` is matched against text in lower case."""

    def __init__(self, work: str) -> None:
        self._work = re.compile(work.encode())
        self._windows = 0
        self._begin()

    def steps(self, block: bytes, read: list[Span]) -> Iterator[Span]:
        """Lines that show work, between those that are read. A gap may go on in the next block."""
        start = 0
        for end, following in read:
            yield from self._search(block, start, end)
            self._begin()
            start = following
        yield from self._search(block, start, len(block))

    def _begin(self) -> None:
        self._length = self._next = self._found = 0

    def _search(self, block: bytes, start: int, end: int) -> Iterator[Span]:
        origin = start - self._length
        self._length += end - start
        if self._length < _SHORTEST_GAP:
            return
        while origin + self._next < end and self._found < _STEPS_PER_GAP and self._windows < _MOST_WINDOWS:
            at = max(origin + self._next, start)
            self._next = max(2 * self._next, _WINDOW)
            window = block[at : min(at + _WINDOW, end)]
            if _is_set_up(window):
                continue
            self._windows += 1
            if step := self._work.search(window.lower()):
                self._found += 1
                at += step.start()
                yield block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at) + 1 or len(block)


def _is_set_up(text: bytes) -> bool:
    """Whether it is all NCCL's, and has no call. A large job's start-up would use up every window."""
    return text.count(b"] NCCL INFO ") >= text.count(b"\n") > 0 and b" opCount " not in text
