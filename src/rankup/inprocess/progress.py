"""A rank's answers: a cheap heartbeat, a snapshot with its stack and recorded operations, and a profile."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from . import protocol, recorders, serving, stacks, tracebacks, transfers
from .sampler import Sampler

_MOST_ENTRIES, _ENTRIES_AT_EXIT = 4000, 256
_TRANSFERS_HOLD_FOR = 600.0
_KEPT = (
    *("record_id", "pg_id", "process_group", "collective_seq_id", "p2p_seq_id", "op_id", "is_p2p"),
    *("profiling_name", "retired", "state", "time_created_ns", "thread_id"),
)


class Progress:
    def __init__(self, thread: int) -> None:
        """`thread` has just joined a process group. Older entries are another group's, of the same name."""
        # The one that most often trains, and the one that does so now.
        self._joined_by = self._usual = self._thread = thread
        self._since_ns = time.time_ns()
        self._statuses: dict[str, tuple[int, int]] = {}
        self._record: protocol.Details = {}
        self._recorded_at: list[object] = []
        self.sampler = Sampler(thread)
        self._transfers: tuple[bool, set[int]] | None = None
        self._transfers_read_at = -math.inf
        self._place, self._steps_seen = "", 0
        self._steps: list[tuple[str, int]] | None = None

    def heartbeat(self, sample: bool = False) -> protocol.Heartbeat:
        numbers, self._thread = recorders.sequence_numbers(), stacks.working_thread(self._usual)
        unreadable: dict[str, str] = {}
        if not recorders.being_changed():
            dumps, unreadable = recorders.read(numbers, with_entries=False)
            self._statuses = {
                f"{backend}/{key}": (
                    int(status["last_enqueued_collective"]),
                    int(status["last_completed_collective"]),
                )
                for backend, dump in dumps.items()
                for key, status in dump.get("pg_status", {}).items()
            }
        counters = {}
        with contextlib.suppress(Exception):
            counters = recorders.counters(numbers)
            if sample:
                self.sampler.on_heartbeat(self._thread, counters)
        return protocol.Heartbeat(
            statuses=self._statuses,
            begun=sum(counters.values()),
            # They also move with what no recorder shows, such as Gloo's sends, or an engine's steps.
            numbers=f"{hash(repr(numbers))}/{serving.steps}",
            position=self._position(),
            outline=stacks.outline(self._thread),
            in_distributed=stacks.in_torch_distributed(self._thread),
            trains=serving.trains,
            rests=serving.rests(),
            unreadable=unreadable,
        )

    def snapshot(self, heartbeat: protocol.Heartbeat | None = None) -> protocol.Details:
        """`heartbeat` is one that was just taken."""
        heartbeat = heartbeat or self.heartbeat()
        # A full dump holds the interpreter for up to 0.1 s, so a slow step must not pay for it again and
        # again. Two are taken, since torch counts a collective a moment before it records it.
        now = heartbeat["statuses"], heartbeat["numbers"]
        if recorders.being_changed():
            self._record, self._recorded_at = {}, []
        elif not (self._recorded_at == [now, now] and self._is_idle()):
            self._record = self._read_record(recorders.sequence_numbers(), _MOST_ENTRIES)
            self._recorded_at = [*self._recorded_at[-1:], now]
        self._find_training_thread(self._record.get("dumps", ()))
        details = self._record.copy()
        with contextlib.suppress(Exception):
            details["transfer"] = stacks.transfer(self._thread)
        with contextlib.suppress(Exception):
            details["handling"] = tracebacks.being_handled(self._thread)
        details["frames"] = stacks.frames(self._thread)
        details["thread"], details["time_ns"] = self._thread, time.time_ns()
        return details

    def profile(self, then_closely: bool, read_recorders: bool) -> protocol.Profile:
        if read_recorders and time.monotonic() > self._transfers_read_at + _TRANSFERS_HOLD_FOR:
            self._read_transfers()
        profile = self.sampler.collect(self._thread, then_closely)
        profile["gpu"] = recorders.gpu()
        if self._transfers:
            profile["transfers"], partners = self._transfers
            profile["partners"] = tuple(sorted(partners | self.sampler.partners))
        return profile

    def tick(self) -> None:
        self.sampler.on_tick(self._thread)

    def _position(self) -> str:
        """With no recorded collective to show progress, a loop around one long call would seem to hang."""
        before, self._place = self._place, stacks.position(self._thread)
        if self._place == before and not any(done > 0 for _, done in self._statuses.values()):
            earlier, self._steps = self._steps, stacks.steps(self._thread)
            self._steps_seen += earlier is not None and earlier != self._steps
        else:
            self._steps = None
        return f"{self._place}/{self._steps_seen + serving.steps}"

    def _read_transfers(self) -> None:
        if recorders.being_changed():
            return
        self._transfers_read_at, numbers = time.monotonic(), recorders.sequence_numbers()
        dumps, _ = recorders.read(numbers, with_entries=True, with_frames=False)
        self._find_training_thread(dumps.values())
        # A side group, such as Gloo's beside NCCL in an old torch, need not be readable.
        self._transfers = transfers.read(dumps, numbers) if dumps else None

    def _find_training_thread(self, dumps: Iterable[Any]) -> None:
        issued = Counter(entry.get("thread_id", "") for dump in dumps for entry in dump["entries"])
        self._usual = stacks.training_thread(self._joined_by, issued)
        self._thread = stacks.working_thread(self._usual)

    def at_exit(self) -> protocol.Details:
        # The groups may have been destroyed by now, and their recorders are still there.
        usual: dict[str, dict[str, int]] = {"gloo": {}, recorders.LEGACY_NCCL: {}, "nccl2": {}}
        return (
            self._read_record({**usual, **recorders.sequence_numbers()}, _ENTRIES_AT_EXIT)
            if recorders.c10d()
            else {}
        )

    def _is_idle(self) -> bool:
        """Otherwise an entry may change while the counters do not."""
        dumps = self._record.get("dumps", ())
        return all(dump["entries"][-1]["retired"] for dump in dumps if dump["entries"])

    def _read_record(self, numbers: dict[str, dict[str, int]], most: int) -> protocol.Details:
        dumps, unreadable = recorders.read(numbers, with_entries=True)
        callers: dict[tuple[tuple[str, int, str], ...], int] = {}
        trimmed, release = [], str(getattr(sys.modules.get("torch"), "__version__", ""))
        for backend, dump in dumps.items():
            try:
                entries = [
                    each for each in dump["entries"][-most:] if each["time_created_ns"] >= self._since_ns
                ]
                entries = [_trim(each, callers) for each in entries]
                trimmed.append(protocol.Dump(torch=release, pg_status=dump.get("pg_status"), entries=entries))
            except (AttributeError, LookupError, TypeError):
                unreadable[backend] = "its entries have a shape that rankup does not know"
        connecting = _connecting(numbers, dumps.get(recorders.LEGACY_NCCL), self._since_ns)
        return protocol.Details(
            dumps=trimmed,
            callers=[list(caller) for caller in callers],
            members={name: group for name, group in recorders.groups().items() if name != "0"},
            connecting=connecting,
            connect_timeout=max(map(recorders.group_timeout, connecting), default=0.0),
            unreadable=unreadable,
        )


def _trim(entry: dict[str, Any], callers: dict[tuple[tuple[str, int, str], ...], int]) -> dict[str, Any]:
    trimmed = {key: entry[key] for key in _KEPT if key in entry}
    if not entry.get("retired"):
        trimmed["timeout_ms"] = recorders.timeout_ms(entry)
    trimmed["input_dtypes"] = list(entry.get("input_dtypes") or ())[:1]
    inputs, outputs = (
        [math.prod(shape) for shape in entry.get(key) or ()] for key in ("input_sizes", "output_sizes")
    )
    trimmed["input_sizes"] = [
        [count] for count in (inputs if len(inputs) < 2 else (inputs[0], sum(inputs[1:])))
    ]
    trimmed["output_sizes"] = [[count] for count in sorted(set(outputs))[:2]]
    frames = []
    for frame in entry.get("frames") or ():
        frames.append((frame["filename"], frame["line"], frame["name"]))
        if not stacks.is_library(frame["filename"]):
            break
    trimmed["frames"] = callers.setdefault(tuple(frames), len(callers))
    return trimmed


def _connecting(numbers: dict[str, dict[str, int]], dump: Any, since_ns: int) -> list[str]:
    """ProcessGroupNCCL counts a group's first collective, builds the communicator, and then records it."""
    entries = dump["entries"] if dump else None
    if entries is None or (entries and entries[0]["record_id"] and entries[0]["time_created_ns"] >= since_ns):
        return []  # its entry may have been overwritten
    recorded = {
        each["process_group"][0]
        for each in entries
        if each["collective_seq_id"] and each["time_created_ns"] >= since_ns
    }
    return [
        name
        for name, number in numbers[recorders.LEGACY_NCCL].items()
        if number == 1 and name not in recorded
    ]
