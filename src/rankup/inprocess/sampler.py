"""Samples of where a rank's training thread is, and of how many collectives it has begun.

One comes nearly free with each heartbeat. At the fast rate there are 30 a second, for a few seconds. The
job's own threads run no code of rankup's for this.
"""

from __future__ import annotations

import gc
import linecache
import re
import time
from collections import Counter
from types import CodeType
from typing import TYPE_CHECKING

from . import protocol, recorders, stacks, transfers
from .threads import current_frames

_PERIOD, _FAST_FOR = 1 / 30, 10.0
_MOST_SAMPLES, _MOST_FRAMES, _MOST_CODES = 2000, 24, 5000
# Moves each tick within its period, so that the ticks cannot fall into step with the job.
_GOLDEN_RATIO = 0.6180339887
# Python code gives up the interpreter after 5 ms. The garbage collector does not.
_HELD_UP = 0.006
# Work that rank 0 often does alone.
_EXTRA_WORK = re.compile(
    r"(^|_)(save|eval|evaluate|evaluation|validate|validation)(_|$)|^(compile_fx|_find_and_load)$"
)

if TYPE_CHECKING:
    _Counters = dict[tuple[str, str], int]
    # What its outer frames mark it as, whether it sleeps, and its frames up to the user's own.
    _Stack = tuple[str, bool, tuple[tuple[CodeType, int], ...]]


class Sampler:
    def __init__(self, thread: int) -> None:
        self._marks: dict[CodeType, tuple[bool, bool, bool]] = {}
        self._fast_until, self._tick = 0.0, 0
        # The peers of the sends and receives that the thread has been seen in.
        self.partners: set[int] = set()
        self._clear(thread)

    def _clear(self, thread: int) -> None:
        self._counts: list[tuple[float, _Counters]] = []
        self._stacks: Counter[_Stack] = Counter()
        self._run_delay = stacks.run_delay(thread)
        self._collections = _full_collections()

    def until_tick(self) -> float | None:
        """Seconds until the next sample at the fast rate; None at the slow one."""
        now = time.monotonic()
        return max(_time_of(self._tick) - now, 0.0) if now < self._fast_until else None

    def on_tick(self, thread: int) -> None:
        """A sample that comes late stands for all the ticks that it missed."""
        now, first = time.monotonic(), self._tick
        self._tick = max(first + 1, int(now / _PERIOD))
        self._tick += _time_of(self._tick) <= now
        collections = _full_collections()
        collected = collections != self._collections and now - _time_of(first) > _HELD_UP
        self._collections = collections
        # The stack first: a call into torch may let the thread run on.
        stack = ("gc", False, ()) if collected else self._stack(thread)
        self._add(stack, recorders.counters(recorders.sequence_numbers()), self._tick - first)

    def on_heartbeat(self, thread: int, counters: _Counters) -> None:
        if self.until_tick() is None:
            self._add(self._stack(thread), counters, 1)

    def collect(self, thread: int, then_fast: bool) -> protocol.Profile:
        """All since the last call, with nothing on the GPU or on transfers."""
        counts, before, after = self._counts, self._run_delay, stacks.run_delay(thread)
        groups = []
        for group, last in counts[-1][1].items() if counts else ():
            if 0 <= counts[0][1].get(group, -1) < last:
                key, size = transfers.identity(*group)
                begun = [numbers.get(group, 0) for _, numbers in counts]
                groups.append(protocol.GroupSamples(key=key, size=size, begun=begun))
        profile = protocol.Profile(
            times=[round(at, 4) for at, _ in counts],
            groups=groups,
            stacks=[_describe(stack, count) for stack, count in self._stacks.items()],
            run_delay=after - before if before and after else 0.0,
            gpu="",
            transfers=False,
            partners=None,
        )
        self._clear(thread)
        now = time.monotonic()
        self._fast_until, self._tick = now + _FAST_FOR if then_fast else 0.0, int(now / _PERIOD) + 1
        return profile

    def _add(self, stack: _Stack, counters: _Counters, weight: int) -> None:
        if counters and len(self._counts) < _MOST_SAMPLES:
            self._counts.append((time.monotonic(), counters))
            self._stacks[stack] += weight

    def _stack(self, thread: int) -> _Stack:
        frame, in_library = current_frames().get(thread), True
        inner: list[tuple[CodeType, int]] = []
        in_loader = in_extra_work = False
        while frame:
            is_library, is_loader, is_extra_work = self._marks.get(frame.f_code) or self._mark(frame.f_code)
            if in_library and len(inner) < _MOST_FRAMES:
                inner.append((frame.f_code, frame.f_lineno or 0))
            in_library &= is_library
            in_loader |= is_loader
            in_extra_work |= is_extra_work
            frame = frame.f_back
        # DDP waits for its collectives inside the backward pass, with no frame to show it.
        asleep = bool(inner) and inner[0][0].co_name == "_engine_run_backward" and stacks.is_asleep(thread)
        stack = ("extra work" if in_extra_work else "loader" if in_loader else "", asleep, tuple(inner))
        if stack not in self._stacks and (transfer := stacks.transfer(thread)):
            self.partners.add(transfer["peer"])
        return stack

    def _mark(self, code: CodeType) -> tuple[bool, bool, bool]:
        if len(self._marks) >= _MOST_CODES:
            self._marks.clear()
        file = code.co_filename
        marks = stacks.is_library(file), "/torch/utils/data/" in file, bool(_EXTRA_WORK.search(code.co_name))
        self._marks[code] = marks
        return marks


def _time_of(tick: int) -> float:
    """The same for all ranks of a host, so that what they miss between two ticks cancels out."""
    return (tick + tick * _GOLDEN_RATIO % 1) * _PERIOD


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _describe(stack: _Stack, count: int) -> protocol.StackSamples:
    mark, asleep, inner = stack
    frames = [(code.co_filename, line, code.co_name, "") for code, line in reversed(inner)]
    if frames:
        file, line, function, _ = frames[-1]
        frames[-1] = (file, line, function, linecache.getline(file, line).strip()[:200])
    return protocol.StackSamples(mark=mark, asleep=asleep, frames=frames, count=count)
