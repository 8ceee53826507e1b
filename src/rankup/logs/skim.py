"""Picks the lines of a large log that are worth reading."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from rankup.logs.phrases import Phrases, shape

# The first few lines of each shape come with their neighbours: enough before them to hold a traceback.
_WITH_CONTEXT = 2
_BEFORE, _AFTER = 80, 8
# Later ones come alone, so that every rank is heard, and at last are only counted.
_PER_SHAPE = 4096
_IN_ALL = 100_000
_SHAPES_REMEMBERED = 100_000
_EDGE = 12  # lines read at the beginning and the end of every log


class Skimmer:
    """Finds `alarms` always, and `details` until they prove to be a flood. One serves all of a job's logs."""

    def __init__(self, alarms: Iterable[str], details: Iterable[str]) -> None:
        self._alarms = frozenset(alarms)
        self._phrases = Phrases([*sorted(self._alarms), *details])
        self._seen: Counter[int] = Counter()
        self._picked = 0
        self.passed_over: Counter[str] = Counter()

    def skim(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Runs of neighbouring lines, in order, each with the number of its first line."""
        number = 1  # of the line at the start of `block`
        rest = b""  # the end of the previous block, after what was picked from it
        owed = _EDGE  # lines still to be picked at the start of `block`
        for block in blocks:
            flat = block.replace(b"\r", b"\n") if b"\r" in block else block
            spans, wants_rest, owed = self._spans(flat, owed)
            if wants_rest and rest:
                yield number - rest.count(b"\n"), rest
            counted = done = 0
            for start, end in _merged(spans):
                number += block.count(b"\n", counted, start)
                counted, done = start, end
                yield number, block[start:end]
            number += _count_lines(block, counted)
            rest = block[_back(flat, len(block), _BEFORE, done) :]
            self._drop_floods()
        if rest := rest[_back(rest, len(rest), _EDGE, 0) :]:
            yield number - rest.count(b"\n"), rest

    def _spans(self, flat: bytes, owed: int) -> tuple[list[tuple[int, int]], bool, int]:
        spans = [(0, _forward(flat, 0, owed))] if owed else []
        wants_rest, owed = False, 0
        start = end = line_shape = floor = 0
        seen, texts = self._seen, self._phrases.texts
        for offset, phrase in self._phrases.in_block(flat):
            if offset >= end:
                start = flat.rfind(b"\n", 0, offset) + 1
                end = flat.find(b"\n", offset) + 1 or len(flat)
                line_shape = hash(shape(flat[start:end]))
            key = line_shape + phrase
            times = seen[key] = seen.get(key, 0) + 1
            if times <= _WITH_CONTEXT and texts[phrase] in self._alarms:
                if end > floor:
                    first, last = _back(flat, start, _BEFORE, floor), _forward(flat, end, _AFTER)
                    spans.append((first, last))
                    wants_rest |= first == 0
                    owed, floor = _AFTER if last == len(flat) else 0, end
            elif times <= _PER_SHAPE and self._picked < _IN_ALL:
                self._picked += 1
                spans.append((start, end))
            else:
                self.passed_over[texts[phrase]] += 1
        if len(seen) > _SHAPES_REMEMBERED:
            seen.clear()
        return spans, wants_rest, owed

    def _drop_floods(self) -> None:
        floods = {text for text, count in self.passed_over.items() if count > _PER_SHAPE} - self._alarms
        if floods.intersection(self._phrases.texts):
            self._phrases = Phrases(text for text in self._phrases.texts if text not in floods)


def _count_lines(block: bytes, start: int) -> int:
    import numpy  # several times quicker than bytes.count, which would take as long as the search

    return int(numpy.count_nonzero(numpy.frombuffer(block, numpy.uint8)[start:] == ord("\n")))


def _back(text: bytes, offset: int, lines: int, floor: int) -> int:
    for _ in range(lines):
        if offset <= floor:
            break
        offset = text.rfind(b"\n", floor, offset - 1) + 1 or floor
    return offset


def _forward(text: bytes, offset: int, lines: int) -> int:
    for _ in range(lines):
        offset = text.find(b"\n", offset) + 1 or len(text)
    return offset


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
