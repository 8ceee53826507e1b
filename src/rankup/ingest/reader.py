"""A source's bytes, as clean lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rankup.ingest import reflow, repair
from rankup.ingest.blocks import BLOCK, blocks
from rankup.ingest.lines import Line, parse, rank_in_name, without_prefixes
from rankup.ingest.phrases import Phrases
from rankup.ingest.skim import Skimmer, Wanted
from rankup.ingest.sources import Source

# So much of a job's logs is read line by line. The rest is skimmed.
CLOSE_READING = BLOCK
_MOST_LINES = 30_000


class Reader:
    """Reads the logs of one job. The phrases say which lines matter once there are too many to read."""

    def __init__(self, wanted: Wanted) -> None:
        self._phrases = Phrases(wanted.phrases)
        self._skimmer = Skimmer(wanted)
        self._allowance = CLOSE_READING

    @property
    def dropped(self) -> set[str]:
        """The phrases that came so often that they were not followed to the end."""
        return self._skimmer.dropped

    def read(self, source: Source) -> Iterator[Line]:
        """The lines that are not blank, in order."""
        rank = rank_in_name(source.name)
        for run, after_gap in self._runs(source):
            for number, text in run:
                statements = reflow.split(text) if text else []
                if len(statements) == 2 and statements[1].rstrip().endswith("most recent call last):"):
                    statements[1] = _prefix_of(statements) + statements[1]
                for statement in statements:
                    line = parse(source.name, number, statement, rank)
                    line.run_on = len(statements) > 1
                    if line.body:
                        line.after_gap, after_gap = after_gap, False
                        yield line

    def _runs(self, source: Source) -> Iterator[tuple[list[repair.Numbered], bool]]:
        """Neighbouring lines, and whether some were left out before them."""
        stream = blocks(source)
        start = list(itertools.islice(stream, 2))
        if len(start) == 1 and len(start[0]) <= self._allowance and start[0].count(b"\n") < _MOST_LINES:
            self._allowance -= len(start[0])
            yield reflow.unwrap(repair.numbered_lines(1, start[0]), self._phrases), False
        else:
            expected = 1
            for number, data in self._skimmer.skim(itertools.chain(start, stream)):
                lines = repair.numbered_lines(number, data)
                count = data.count(b"\n")
                # Whole lines of NCCL or of the ranks, one after the other, show that nothing wrapped them.
                whole = max(data.count(b"] NCCL INFO "), data.count(b"\n[rank") + 1)
                may_be_wrapped = len(lines) > 2 and whole < count
                yield reflow.unwrap(lines, self._phrases) if may_be_wrapped else lines, number > expected
                expected = number + count


def _prefix_of(statements: list[str]) -> str:
    """A traceback that begins after a logger's own words is of the process that the line's prefix names."""
    first, heading = statements
    return first.removesuffix(without_prefixes(first)) if heading.startswith("Traceback") else ""
