"""Picks the lines of a large log that are worth reading.

What is left out is a repetition, or one of thousands of lines with the same phrase. A phrase that only ever
repeats is dropped, and `dropped` says so: from then on, that a line was not read does not mean it is absent.
"""

from __future__ import annotations

import builtins
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rankup.ingest.gaps import Gaps
from rankup.ingest.phrases import Phrases, ending_unlike, shape
from rankup.ingest.spans import Span, back, forward, merged

# The first alarms of each shape come with their neighbours: enough before them to hold a traceback.
_WITH_CONTEXT = 2
_BEFORE, _AFTER = 80, 8
_LOOK_BACK = 64 << 10
# A phrase that has come in this many shapes says little, and from then on is read once in a block.
_SHAPES_PER_PHRASE = 3000
# Later ones come alone, so that the ranks are heard.
_PER_SHAPE = 2048
_PER_WARNING = 64
_ALONE_IN_ALL = 200_000
_FLOOD = 2000  # repetitions, after which a warning or a detail is no longer looked for
_FLOOD_PER_SPEAKER = 4
_CROWDED = 3000  # phrases in a block, above which comparing shapes is quicker than finding them
# After so many crowded blocks in a row, a block is read only if it has a phrase that the flood has not.
_LONG_FLOOD = 32
_SAMPLE = 2048  # bytes at a block's end, which show whether the flood goes on
_EXCEPTIONS = tuple(name for name in vars(builtins) if name.endswith("Error"))
_MOST_LINKED = 4096  # processes whose place in the rings and trees is read
_MOST_REMEMBERED = 200_000
_MOST_PROCESS_LINES = 2_000_000  # in one log
_EDGE = 12  # lines read at the beginning and the end of every log
_LAST_STEPS = 200  # and at the end of one that is longer than a block, or is among the first
_FIRST_LOGS = 64
# Each branch begins with a letter, which makes the search several times quicker.
_RANK_OR_GROUP = re.compile(rb"(?:Rank[ =]?|rank[ =]?|PG (?:ID )?|name=)(\w+)")
_TASK = re.compile(rb" ?\d+: ")


@dataclass(frozen=True)
class Wanted:
    """The phrases that make a line worth reading."""

    failures: Sequence[str] = ()  # in every new shape of line, to the end
    classes: Sequence[str] = ()  # the same, but only in this case, as in "Error"
    warnings: Sequence[str] = ()  # the same, until they flood the log
    notices: Sequence[str] = ()  # the first few, whoever prints them
    per_process: Sequence[str] = ()  # once for each, however many there are
    per_host: Sequence[str] = ()  # once for each
    links: Sequence[str] = ()  # once for each of the first processes
    # Two of `per_process`. A process's line with the second tells all that its line with the first does.
    begun_and_done: tuple[str, str] = ("", "")
    work: str = "(?!)"  # a pattern for steps and answers, of which a few are read after each of the above

    @property
    def phrases(self) -> list[str]:
        """All of them."""
        alarms = [*self.failures, *self.classes, *self.warnings]
        return [*alarms, *self.notices, *self.per_process, *self.per_host, *self.links]


@dataclass(frozen=True)
class _Picks:
    block: bytes
    spans: list[Span]
    looks_back: bool  # into the previous block


class Skimmer:
    """One serves all the logs of a job."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._failures = frozenset([*wanted.failures, *wanted.classes])
        self._alarms = self._failures.union(wanted.warnings)
        self._per_process = frozenset([*wanted.per_process, *wanted.links])
        self._per_host = frozenset(wanted.per_host) - self._alarms
        self._phrases = Phrases(wanted.phrases, exact=wanted.classes)
        self._gaps = Gaps(wanted.work)
        self._warned: set[bytes] = set()  # processes, whose next `done` shows that they outlived it
        self._seen: dict[int, int] = {}
        self._process_lines: set[int] = set()
        self._speakers: Counter[str] = Counter()  # by phrase: the processes that said it
        self._repeats: Counter[str] = Counter()
        self._novelties: Counter[str] = Counter()
        self._alone = self._logs = 0
        self._spent_shapes: set[bytes] = set()  # of crowded blocks that had nothing new
        self._crowded = 0  # blocks in a row
        self._common: set[str] = set()  # the phrases of the last one that was searched
        self._rare: Phrases | None = None  # all others, in a long flood
        self._owed = 0  # lines to be picked at the start of the next block
        self.dropped: set[str] = set()  # the phrases that were not followed to the end

    def skim(self, blocks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        """Runs of neighbouring lines, in order, each with the number of its first line."""
        number = 1
        rest = b""
        self._owed = _EDGE
        self._process_lines.clear()  # a rank's number within a group recurs in other ranks' logs
        self._logs += 1
        for picks in self._picked(blocks):
            if picks.looks_back and (rest := rest[back(rest, len(rest), _LAST_STEPS, 0) :]):
                yield number - rest.count(b"\n"), rest
                rest = b""
            counted = 0
            for start, end in picks.spans:
                number += _lines_in(picks.block[counted:start])
                counted = start
                yield number, picks.block[start:end]
            number += _lines_in(picks.block[counted:])
            rest = _last_of(rest, picks)

    def _picked(self, blocks: Iterable[bytes]) -> Iterator[_Picks]:
        """Searches each block while the next is being read. Both let go of the interpreter's lock."""
        from concurrent.futures import Future, ThreadPoolExecutor

        with ThreadPoolExecutor(1) as searcher:
            under_way: list[Future[_Picks]] = []
            for index, (block, following) in enumerate(itertools.pairwise(itertools.chain(blocks, [b""]))):
                tail = 0 if following else _LAST_STEPS if index or self._logs <= _FIRST_LOGS else _EDGE
                under_way.append(searcher.submit(self._pick, block, tail))
                if len(under_way) > 2:
                    yield under_way.pop(0).result()
            yield from (each.result() for each in under_way)

    def _pick(self, block: bytes, tail: int) -> _Picks:
        flat = block.replace(b"\r", b"\n") if b"\r" in block else block
        spans = [(0, forward(flat, 0, self._owed))] if self._owed else []
        self._owed = 0
        looks_back = False
        if sample := self._sample_of_flood(flat):
            new, looks_back, _ = self._choose(flat, sample)
            spans += new
        elif self._is_spent(flat):
            self._crowded += 1
        else:
            found = self._phrases.in_block(flat)
            self._common = {self._phrases.texts[index] for _, index in found}
            new, looks_back, has_process_lines = self._choose(flat, found)
            spans += new
            self._note_crowding(flat, len(found), bool(new) or has_process_lines)
            self._crowded = self._crowded + 1 if len(found) >= _CROWDED and not has_process_lines else 0
        if tail:
            spans.append((back(flat, len(flat), tail, 0), len(flat)))
            looks_back |= spans[-1][0] == 0
        spans = merged(spans)
        steps = [] if self._crowded else list(self._gaps.steps(flat, spans))
        return _Picks(block, merged(spans + steps) if steps else spans, looks_back)

    def _sample_of_flood(self, flat: bytes) -> list[tuple[int, int]]:
        """The phrases at the end of a block that only carries a long flood on; or none."""
        if self._crowded < _LONG_FLOOD:
            self._rare = None
            return []
        if not self._rare:
            # "Error" is in every line, so the other classes are looked for by name.
            classes = [name for name in _EXCEPTIONS if name.encode() not in flat]
            others = (text for text in self._phrases.texts if text not in self._common)
            flood = flat[-4 * _SAMPLE :].decode(errors="replace").lower()
            classes = [ending_unlike(name, flood) for name in classes]
            self._rare = Phrases(
                [*(ending_unlike(text, flood) for text in others), *classes],
                exact=[*self._wanted.classes, *classes],
            )
        if self._rare.in_block(flat):
            return []
        start = max(len(flat) - _SAMPLE, 0)
        return [(start + offset, index) for offset, index in self._phrases.in_block(flat[start:])]

    def _choose(self, flat: bytes, found: list[tuple[int, int]]) -> tuple[list[Span], bool, bool]:
        """The lines; whether they reach into the previous block; and whether any is `per_process`."""
        spans: list[Span] = []
        looks_back = has_process_lines = False
        start = end = line_shape = floor = 0
        line = process = b""
        seen, texts = self._seen, self._phrases.texts
        begun, done = self._wanted.begun_and_done
        not_done: dict[bytes, Span] = {}
        worn = {each: 0 for each, count in self._novelties.items() if count >= _SHAPES_PER_PHRASE}
        for offset, index in found:
            phrase = texts[index]
            if phrase in worn:
                worn[phrase] += 1
                if worn[phrase] > 1:
                    continue
            if offset >= end:
                start = flat.rfind(b"\n", 0, offset) + 1
                end = flat.find(b"\n", offset) + 1 or len(flat)
                line = flat[start:end]
                line_shape, process = hash(shape(line)), _process(line[:300])
            if phrase in self._per_process:
                has_process_lines = True
                speaker = process or _speaker(line)
                outlives = phrase == done and process in self._warned
                if not (self._is_new(phrase, hash((line_shape, phrase, speaker))) or outlives):
                    continue
                if phrase == begun and process and process not in not_done:
                    not_done[process] = start, end
                    continue
                if phrase == done:
                    not_done.pop(process, None)
                    self._warned.discard(process)
                spans.append((start, end))
                continue
            is_alarm = phrase in self._alarms
            host = process.partition(b":")[0] if phrase in self._per_host else b""
            key = hash((line_shape, phrase, host))
            times = seen[key] = seen.get(key, 0) + 1
            most = _PER_SHAPE if phrase in self._failures else 1 if host else _PER_WARNING
            if is_alarm and process and times <= _PER_SHAPE and len(self._warned) < _MOST_REMEMBERED:
                self._warned.add(process)
            if is_alarm and times <= _WITH_CONTEXT and not (self._crowded and phrase in worn):
                self._novelties[phrase] += 1
                if self._novelties[phrase] == _SHAPES_PER_PHRASE:
                    worn[phrase] = 0
                if end > floor:
                    spans.append((_lead_up(flat, start, floor), forward(flat, end, _AFTER)))
                    looks_back |= spans[-1][0] == 0
                    self._owed, floor = _AFTER if spans[-1][1] == len(flat) else 0, end
            elif times <= most and self._alone < _ALONE_IN_ALL:
                self._alone += 1
                self._speakers[phrase] += 8 if host else 0  # each of a host's GPUs will say it too
                spans.append((start, end))
            elif phrase not in self._failures:
                self._repeats[phrase] += 1
        if len(seen) > _MOST_REMEMBERED:
            seen.clear()
        self._drop_floods()
        return [*spans, *not_done.values()], looks_back, has_process_lines

    def _is_new(self, phrase: str, key: int) -> bool:
        is_new = key not in self._process_lines
        self._process_lines.add(key)
        (self._speakers if is_new else self._repeats)[phrase] += 1
        return is_new

    def _drop_floods(self) -> None:
        def floods(phrase: str, share: float = 1) -> bool:
            return self._repeats[phrase] > share * max(_FLOOD, _FLOOD_PER_SPEAKER * self._speakers[phrase])

        candidates = self._repeats.keys() - self.dropped
        # Dropping compiles the search anew, so those that are about to flood go too.
        going = {each for each in candidates if floods(each, 0.5)} if any(map(floods, candidates)) else set()
        if len(self._process_lines) > _MOST_PROCESS_LINES:
            going |= self._per_process - self.dropped
        if any(self._speakers[each] > _MOST_LINKED for each in self._wanted.links):
            going |= set(self._wanted.links) - self.dropped
        if going:
            self.dropped |= going
            kept = (text for text in self._phrases.texts if text not in going)
            self._phrases = Phrases(kept, exact=self._wanted.classes)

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


def _lines_in(text: bytes) -> int:
    """Twice as quick as `count`, which does not use memchr, and which the searcher would wait for."""
    return len(text) - len(text.replace(b"\n", b""))


def _last_of(rest: bytes, picks: _Picks) -> bytes:
    """The unread lines at the end, to look back to. A block may be short, so those before it can count."""
    unread = picks.spans[-1][1] if picks.spans else 0
    text = picks.block[max(unread, len(picks.block) - _LOOK_BACK) :]
    if len(text) == len(picks.block):
        text = (rest + text)[-_LOOK_BACK:]
    return text[text.find(b"\n") + 1 :] if len(text) == _LOOK_BACK else text


def _process(line: bytes) -> bytes:
    """The `host:pid` of one of NCCL's lines."""
    before, is_nccl, _ = line.partition(b"] NCCL")
    return before.rpartition(b":")[0].rpartition(b" ")[2] if is_nccl else b""


def _speaker(line: bytes) -> tuple[bytes, ...]:
    """srun's label, and the ranks and groups that the line names."""
    task = _TASK.match(line)
    return task[0] if task else b"", *_RANK_OR_GROUP.findall(line, 0, 300)


def _lead_up(text: bytes, offset: int, floor: int) -> int:
    """Where an alarm's neighbours begin. The top of a traceback shows whether it was caught."""
    start = back(text, offset, _BEFORE, floor)
    heading = text.rfind(b"Traceback (most recent", max(floor, offset - _LOOK_BACK // 2), offset)
    return back(text, text.rfind(b"\n", 0, heading) + 1, 1, floor) if 0 <= heading < start else start
