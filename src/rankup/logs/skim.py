"""Picks the lines of a large log that are worth reading.

*Alarms* are the phrases of failures, and a new shape of line that holds one is read. *Details* describe
the job, and are read once for each process. What is left out is a repetition, or one of thousands of
lines with the same phrase.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rankup.logs.phrases import Phrases, shape

# The first alarms of each shape come with their neighbours: enough before them to hold a traceback.
_WITH_CONTEXT = 2
_BEFORE, _AFTER = 80, 8
_LONGEST_NEIGHBOUR = 16 << 10
# A phrase that has come in this many shapes says little, and from then on is read once in a block.
_SHAPES_PER_PHRASE = 3000
# Later ones come alone, so that every rank is heard.
_PER_SHAPE = 2048
_ALONE_IN_ALL = 200_000
_FLOOD = 10_000  # repetitions, after which a detail is no longer looked for
_CROWDED = 3000  # phrases in a block, above which comparing shapes is quicker than finding them
_MOST_REMEMBERED = 200_000
_EDGE = 12  # lines read at the beginning and the end of every log

Span = tuple[int, int]


@dataclass(frozen=True)
class _Picks:
    block: bytes
    spans: list[Span]
    looks_back: bool  # into the previous block
    rest: int  # where the lines begin that the next block may look back to


class Skimmer:
    """One serves all the logs of a job."""

    def __init__(self, alarms: Iterable[str], details: Iterable[str]) -> None:
        self._alarms = frozenset(alarms)
        self._phrases = Phrases([*sorted(self._alarms), *details])
        self._seen: dict[int, int] = {}
        self._repeats: Counter[str] = Counter()
        self._novelties: Counter[str] = Counter()
        self._alone = 0
        self._spent_shapes: set[bytes] = set()  # of crowded blocks that had nothing new
        self._owed = 0  # lines to be picked at the start of the next block
        self.dropped: set[str] = set()  # the details that were not followed to the end

    def skim(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Runs of neighbouring lines, in order, each with the number of its first line."""
        number = 1
        rest = b""
        self._owed = _EDGE
        for picks in self._picked(blocks):
            if picks.looks_back and rest:
                yield number - rest.count(b"\n"), rest
            counted = 0
            for start, end in picks.spans:
                number += picks.block.count(b"\n", counted, start)
                counted = start
                yield number, picks.block[start:end]
            number += _count_lines(picks.block, counted)
            rest = picks.block[picks.rest :]
        if rest := rest[_back(rest, len(rest), _EDGE, 0) :]:
            yield number - rest.count(b"\n"), rest

    def _picked(self, blocks: Iterable[bytes]) -> Iterator[_Picks]:
        """Searches each block while the next is being read. Both let go of the interpreter's lock."""
        from concurrent.futures import Future, ThreadPoolExecutor

        with ThreadPoolExecutor(1) as searcher:
            under_way: list[Future[_Picks]] = []
            for block in blocks:
                under_way.append(searcher.submit(self._pick, block))
                if len(under_way) > 2:
                    yield under_way.pop(0).result()
            yield from (each.result() for each in under_way)

    def _pick(self, block: bytes) -> _Picks:
        flat = block.replace(b"\r", b"\n") if b"\r" in block else block
        spans = [(0, _forward(flat, 0, self._owed))] if self._owed else []
        self._owed = 0
        looks_back = False
        if not self._is_spent(flat):
            found = self._phrases.in_block(flat)
            new, looks_back = self._choose(flat, found)
            spans += new
            self._note_crowding(flat, len(found), bool(new))
        spans = _merged(spans)
        return _Picks(block, spans, looks_back, _back(flat, len(flat), _BEFORE, spans[-1][1] if spans else 0))

    def _choose(self, flat: bytes, found: list[tuple[int, int]]) -> tuple[list[Span], bool]:
        spans: list[Span] = []
        looks_back = False
        start = end = line_shape = floor = 0
        seen, texts = self._seen, self._phrases.texts
        worn = {
            texts.index(each): 0 for each, count in self._novelties.items() if count >= _SHAPES_PER_PHRASE
        }
        for offset, index in found:
            if index in worn:
                worn[index] += 1
                if worn[index] > 1:
                    continue
            if offset >= end:
                start = flat.rfind(b"\n", 0, offset) + 1
                end = flat.find(b"\n", offset) + 1 or len(flat)
                line_shape = hash(shape(flat[start:end]))
            phrase = texts[index]
            is_alarm = phrase in self._alarms
            process = b"" if is_alarm else _process(flat[start : min(end, start + 200)])
            key = hash((line_shape, phrase, process))
            times = seen[key] = seen.get(key, 0) + 1
            if is_alarm and times <= _WITH_CONTEXT:
                self._novelties[phrase] += 1
                if self._novelties[phrase] == _SHAPES_PER_PHRASE:
                    worn[index] = 0
                if end > floor:
                    spans.append((_back(flat, start, _BEFORE, floor), _forward(flat, end, _AFTER)))
                    looks_back |= spans[-1][0] == 0
                    self._owed, floor = _AFTER if spans[-1][1] == len(flat) else 0, end
            elif times <= (1 if process else _PER_SHAPE) and self._alone < _ALONE_IN_ALL:
                self._alone += 1
                spans.append((start, end))
            elif not is_alarm:
                self._repeats[phrase] += 1
        if len(seen) > _MOST_REMEMBERED:
            seen.clear()
        self._drop_floods()
        return spans, looks_back

    def _drop_floods(self) -> None:
        most = _FLOOD if self._alone < _ALONE_IN_ALL else 0
        if floods := {phrase for phrase, count in self._repeats.items() if count > most} - self.dropped:
            self.dropped |= floods
            self._phrases = Phrases(text for text in self._phrases.texts if text not in floods)

    def _is_spent(self, flat: bytes) -> bool:
        # Exit codes and signals differ only in their digits, which a shape does not have.
        if not self._spent_shapes or b"xit" in flat or b"ignal" in flat:
            return False
        return self._spent_shapes.issuperset(shape(flat).split(b"\n"))

    def _note_crowding(self, flat: bytes, phrases: int, anything_new: bool) -> None:
        if phrases < _CROWDED or sum(map(len, self._spent_shapes)) > 4 * len(flat):
            self._spent_shapes.clear()
        elif not anything_new:
            self._spent_shapes.update(shape(flat).split(b"\n"))


def _process(line: bytes) -> bytes:
    """The `host:pid` of one of NCCL's lines."""
    before, is_nccl, _ = line.partition(b"] NCCL")
    return before.rpartition(b":")[0].rpartition(b" ")[2] if is_nccl else b""


def _count_lines(block: bytes, start: int) -> int:
    if len(block) - start < 1 << 18:
        return block.count(b"\n", start)
    import numpy  # several times quicker than bytes.count, which would take as long as the search

    return int(numpy.count_nonzero(numpy.frombuffer(block, numpy.uint8)[start:] == ord("\n")))


def _back(text: bytes, offset: int, lines: int, floor: int) -> int:
    for _ in range(lines):
        if offset <= floor:
            break
        start = text.rfind(b"\n", floor, offset - 1) + 1 or floor
        if offset - start > _LONGEST_NEIGHBOUR:
            break
        offset = start
    return offset


def _forward(text: bytes, offset: int, lines: int) -> int:
    for _ in range(lines):
        end = text.find(b"\n", offset) + 1 or len(text)
        if end - offset > _LONGEST_NEIGHBOUR:
            break
        offset = end
    return offset


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
