"""Loads Flight Recorder's files, which are JSON or pickles, without running anything that they hold."""

from __future__ import annotations

import json
import re
import struct
from typing import Any

from rankup.errors import UsageError
from rankup.ingest.flight import read_record
from rankup.job.state import JobState, RankSnapshot

_NUMBERS = {b"K": "<B", b"M": "<H", b"J": "<i", b"G": ">d"}
_STRINGS = {b"\x8c": "<B", b"X": "<I", b"C": "<B", b"B": "<I", b"\x8a": "<B"}  # by the form of their length
_PUTS = {b"q": "<B", b"r": "<I"}
_GETS = {b"h": "<B", b"j": "<I"}
_CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
_SHORT_TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
_SKIPPED = {b"\x80": 1, b"\x95": 8}  # the protocol's number, and frames
_ARGUMENTS = {code: struct.Struct(form) for code, form in (_NUMBERS | _STRINGS | _PUTS | _GETS).items()}
_DEEPEST = 16
_MOST_VALUES_PER_BYTE = 16
_FINISHED_KEPT = 256  # for each rank


class JobDumps:
    """The dumps of one job. A dump does not hold its rank: that is at the end of the file's name."""

    def __init__(self) -> None:
        self.sources: dict[int, str] = {}
        self._snapshots: dict[int, RankSnapshot] = {}

    def add(self, source: str, dump: dict[str, Any]) -> None:
        named = re.search(r"(?<!\d)(\d{1,6})\D*$", source.replace("\\", "/").rpartition("/")[2])
        rank = int(named[1]) if named else len(self._snapshots)
        record = read_record([dump], finished_kept=_FINISHED_KEPT)
        self._snapshots[rank] = RankSnapshot(
            rank,
            world_size=record.world_size,
            collectives=record.collectives,
            groups=record.groups,
            unrecorded=record.unrecorded,
        )
        self.sources[rank] = source

    def state(self) -> JobState:
        return JobState.of(self._snapshots.values())


def is_dump(head: bytes) -> bool:
    """Whether a file that begins so may be a dump."""
    if head[:1] == b"\x80" and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return any(key in head for key in (b"entries", b"pg_config", b"pg_status"))
    keys = (b'"pg_config"', b'"pg_status"', b'"collective_seq_id"', b'"profiling_name"')
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and any(key in head for key in keys)


def load(data: bytes) -> dict[str, Any]:
    """The dump's dictionary."""
    try:
        dump = _unpickle(data) if data.startswith(b"\x80") else json.loads(data)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error) as error:
        reason = error if isinstance(error, UsageError) else "it is damaged or cut short"
        raise UsageError(f"not a Flight Recorder dump: {reason}") from None
    if not isinstance(dump, dict):
        raise UsageError("not a Flight Recorder dump: it holds no dictionary")
    return dump


def _unpickle(data: bytes) -> Any:
    """The opcodes for numbers, text, lists and dictionaries, and no others.

    `pickle` can be kept from importing, but not from allocating gigabytes for a file of ten bytes.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    offset = 0
    while (code := data[offset : offset + 1]) != b".":
        offset += 1
        if form := _ARGUMENTS.get(code):
            (argument,) = form.unpack_from(data, offset)
            offset += form.size
            if code in _GETS:
                stack.append(memo[argument])
            elif code in _PUTS:
                memo[argument] = stack[-1]
            elif code in _NUMBERS:
                stack.append(argument)
            else:
                raw, offset = data[offset : offset + argument], offset + argument
                is_number = code == b"\x8a"
                stack.append(
                    int.from_bytes(raw, "little", signed=True) if is_number else raw.decode(errors="replace")
                )
        elif code == b"(":
            marks.append(len(stack))
        elif code in (b"]", b"}"):
            stack.append([] if code == b"]" else {})
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code == b"\x94":
            memo[len(memo)] = stack[-1]
        elif code in _SKIPPED:
            offset += _SKIPPED[code]
        else:
            _gather(code, stack, marks)
    _refuse_blow_up(stack[-1], _MOST_VALUES_PER_BYTE * len(data))
    return stack[-1]


def _gather(code: bytes, stack: list[Any], marks: list[int]) -> None:
    """Moves the values on top of the stack into a container."""
    if not code:
        raise ValueError("no end")
    if code in (b"e", b"u", b"t"):
        first = marks.pop()
    elif count := _SHORT_TUPLES.get(code) or {b"a": 1, b"s": 2}.get(code):
        first = len(stack) - count
    else:
        raise UsageError("it is a pickle that holds more than plain data")
    values = stack[first:]
    del stack[first:]
    if code in (b"e", b"a"):
        stack[-1].extend(values)
    elif code in (b"u", b"s"):
        stack[-1].update(zip(values[::2], values[1::2], strict=True))
    else:
        stack.append(values)  # a tuple, as a list: that cannot be a key, so nothing nested is ever hashed


def _refuse_blow_up(value: Any, allowance: int) -> None:
    """A pickle can refer to one list many times over, or to a list from within itself."""
    level = [value]
    for _ in range(_DEEPEST):
        containers = [each for each in level if isinstance(each, (list, dict))]
        allowance -= sum(map(len, containers))
        if not containers:
            return
        if allowance < 0:
            break
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise UsageError("it is a pickle that nests or repeats its data beyond reason")
