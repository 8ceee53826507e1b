"""What the ranks said when PyTorch's NCCL watchdog fired: which collective each stood in."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rankup.diagnosis.quotes import Quote, Quoter
from rankup.logs.lines import Line

_WORK = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,12}), ?)?OpType=(\w+)(?:, ?NumelIn=(\d{1,20}))?")
_ENQUEUED = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})"
)
_GROUP_RANK = re.compile(r"\[(?:PG (?:ID )?(\d+)[^\]]{0,80} )?Rank (\d{1,7})\]")
_MOST_RANKS = 16384


@dataclass(frozen=True, slots=True)
class Wait:
    """The collective that a rank timed out in."""

    sequence: int | None
    operation: str
    elements: int | None
    quote: Quote


class Watchdog:
    """By global rank. The watchdog's own `[Rank N]` counts within a group, and so do sequence numbers."""

    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self.waits: dict[int, Wait] = {}
        self.idle: dict[int, tuple[int, Quote]] = {}  # ranks with nothing pending, and their last collective
        self.one_group = True

    def observe(self, line: Line) -> None:
        """Learn from a line that is not NCCL's."""
        body = line.body
        if ("WorkNCCL" not in body and "enqueued" not in body) or not (named := _GROUP_RANK.search(body)):
            return
        rank = int(named[2]) if line.rank is None else line.rank
        if rank != int(named[2]) or named[1] not in (None, "0"):
            self.one_group = False
        if len(self.waits) + len(self.idle) >= _MOST_RANKS:
            return
        if (work := _WORK.search(body)) and rank not in self.waits:
            sequence, elements = (int(number) if number else None for number in (work[1], work[3]))
            self.waits[rank] = Wait(sequence, work[2], elements, self._quoter.quote())
        elif (counts := _ENQUEUED.search(body)) and counts[1] == counts[2] and rank not in self.idle:
            self.idle[rank] = int(counts[1]), self._quoter.quote()
