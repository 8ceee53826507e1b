"""A group as the algorithms see it: its links, its shape, and the few things that they can do.

An algorithm that touches its data only through `run`, `copy`, `combine` and `compare` can be compiled: it is
run once while these merely take notes, and the core then repeats the notes for each equal call.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rankup.backend.calls import STAMP_BYTES, CallSignature
from rankup.backend.native import core
from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Combine, Disagreement, Transfer, Watch, exchange
from rankup.backend.transport.link import PeerLink
from rankup.backend.transport.schedule import (
    NotForCore,
    combine_step,
    compare_step,
    copy_step,
    raise_for,
    steps_of,
)

MOST_DIRECT = 16
"""More ranks of one host than this form a ring, which needs two links where they would need one to each."""

SCRATCH = 8 * 1024 * 1024
"""The most bytes of partial sums that a rank holds."""

_ALIGNMENT = 64  # A cache line, and a multiple of every element size.
NO_DATA = memoryview(bytearray())


class Compiled(NamedTuple):
    schedule: core.Schedule
    algorithm: str
    steps: int


class GroupContext:
    def __init__(
        self, topology: Topology, links: dict[int, PeerLink], watch: Watch, uses_core: bool = False
    ) -> None:
        self.rank, self.size = topology.rank, topology.size
        self.hosts, self.host = topology.hosts, topology.host
        self.parent, self.children = topology.parent, topology.children
        self.links = links
        # Host by host, so that a ring or chain enters and leaves each host once.
        self.order = [member for host in self.hosts for member in host]
        # Each rank starts with another peer, so that they do not all crowd the same one.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

        self.stamp = memoryview(bytearray(STAMP_BYTES))  # Of the call in progress.
        self.agreed = True
        self.uses_core = uses_core
        self._notes: list[list[core.Step]] | None = None
        self._watch = watch
        self._scratch: dict[object, memoryview] = {}

    def begin(self, call: CallSignature, number: int) -> None:
        self.stamp[:], self.agreed = call.stamp(number), False

    def run(self, transfers: Sequence[Transfer]) -> None:
        if self._notes is not None:
            self._notes.append(steps_of(transfers))
        elif not self.uses_core:
            exchange(transfers, self._watch)
        else:
            try:
                schedule = core.Schedule([steps_of(transfers)], [])
            except NotForCore:
                schedule = None
            if schedule:
                raise_for(*schedule.run([], self._watch))
            else:
                exchange(transfers, self._watch)

    def copy(self, target: memoryview, source: memoryview) -> None:
        if self._notes is None:
            target[:] = source
        elif source:
            self._notes.append([copy_step(target, source)])

    def combine(self, combine: Combine, left: memoryview, right: memoryview, out: memoryview) -> None:
        if self._notes is not None:
            self._notes.append([combine_step(combine, left, right, out)])
        elif self.uses_core and combine.kernel:
            combine.kernel(left, right, out)
        else:
            combine.in_python(left, right, out)

    def compare(self, data: memoryview, expected: memoryview) -> None:
        if self._notes is not None:
            self._notes.append([compare_step(data, expected)])
        elif data != expected:
            raise Disagreement

    def needs_python(self) -> None:
        """Call it before touching data in any other way."""
        if self._notes is not None:
            raise NotForCore

    def compile(self, buffers: list[memoryview], algorithm: Callable[[], str]) -> Compiled | None:
        """`algorithm()` is a whole call, and touches no tensor but those of `buffers`."""
        self._notes = []
        try:
            name = algorithm()
            return Compiled(core.Schedule(self._notes, buffers), name, sum(map(len, self._notes)))
        except NotForCore:
            return None
        finally:
            self._notes, self.agreed = None, False

    def run_compiled(self, schedule: core.Schedule, buffers: list[memoryview]) -> None:
        raise_for(*schedule.run(buffers, self._watching(schedule)))

    def resume(self, schedule: core.Schedule) -> None:
        raise_for(*schedule.resume(self._watching(schedule)))

    def _watching(self, schedule: core.Schedule) -> Watch:
        def watch(idle: float, awaited: list[int]) -> None:
            self.agreed = schedule.has_checked()
            self._watch(idle, awaited)

        return watch

    def scratch(self, use: object, capacity: int) -> memoryview:
        """The same memory at each call with one `use`, so schedules share it. Untouched pages are free."""
        if use not in self._scratch:
            self._scratch[use] = memoryview(mmap.mmap(-1, capacity, mmap.MAP_PRIVATE))
        return self._scratch[use]

    def order_from(self, root: int) -> list[int]:
        """`order`, but with `root` first, and the rest of its host next."""
        home = next(host for host in self.hosts if root in host)
        away = [member for host in self.hosts if host is not home for member in host]
        return [root, *(member for member in home if member != root), *away]


def tree(members: Sequence[int], rank: int, fan_out: int) -> tuple[int | None, list[int]]:
    """The parent and children of `rank` in a tree under `members[0]`. A fan-out of 1 makes a chain."""
    index = members.index(rank)
    parent = members[(index - 1) // fan_out] if index else None
    return parent, list(members[index * fan_out + 1 : (index + 1) * fan_out + 1])


def split(data: memoryview, count: int) -> list[memoryview]:
    """Cut `data` into `count` nearly equal parts of whole elements. The last ones may be empty."""
    step = -(-len(data) // (count * _ALIGNMENT)) * _ALIGNMENT
    return [data[index * step : (index + 1) * step] for index in range(count)]


def cut(data: memoryview, sizes: Iterable[int]) -> list[memoryview]:
    """Consecutive parts of `data`."""
    parts, start = [], 0
    for size in sizes:
        parts.append(data[start : start + size])
        start += size
    return parts


def blocks(size: int, block: int) -> Iterator[slice]:
    block = max(block // _ALIGNMENT, 1) * _ALIGNMENT
    return (slice(start, start + block) for start in range(0, size, block))
