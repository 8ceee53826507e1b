"""A source's bytes, as clean lines."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from rankup.logs import reflow, repair
from rankup.logs.blocks import BLOCK, blocks
from rankup.logs.lines import Line, parse, rank_in_name
from rankup.logs.phrases import Phrases
from rankup.logs.skim import Skimmer
from rankup.logs.sources import Source

# So much of a job's logs is read line by line. The rest is skimmed.
CLOSE_READING = BLOCK
_MOST_LINES = 30_000


class Reader:
    """Reads the logs of one job. The phrases say which lines matter once there are too many to read."""

    def __init__(self, alarms: Sequence[str], details: Sequence[str]) -> None:
        self._phrases = Phrases([*alarms, *details])
        self._skimmer = Skimmer(alarms, details)
        self._allowance = CLOSE_READING

    @property
    def dropped(self) -> set[str]:
        """The details that came so often that they were not followed to the end."""
        return self._skimmer.dropped

    def read(self, source: Source) -> Iterator[Line]:
        """The lines that are not blank, in order."""
        rank = rank_in_name(source.name)
        for run in self._runs(source):
            for number, text in run:
                statements = reflow.split(text) if text else []
                for statement in statements:
                    line = parse(source.name, number, statement, rank)
                    line.run_on = len(statements) > 1
                    if line.body:
                        yield line

    def _runs(self, source: Source) -> Iterator[list[repair.Numbered]]:
        stream = blocks(source)
        start = list(itertools.islice(stream, 2))
        if len(start) == 1 and len(start[0]) <= self._allowance and start[0].count(b"\n") < _MOST_LINES:
            self._allowance -= len(start[0])
            yield reflow.unwrap(repair.numbered_lines(1, start[0]), self._phrases)
        else:
            for number, data in self._skimmer.skim(itertools.chain(start, stream)):
                lines = repair.numbered_lines(number, data)
                yield reflow.unwrap(lines, self._phrases) if len(lines) > 2 else lines
