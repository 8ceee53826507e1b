"""A group as the algorithms see it: its links, its shape, and the three things that they can do.

An algorithm that touches its data only through `run`, `copy` and `combine` can be compiled: it is run once
while these merely take notes, and the core then repeats the notes for each equal call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from rankup.backend.calls import STAMP_BYTES, CallSignature
from rankup.backend.native import core
from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Combine, Transfer, Watch, exchange
from rankup.backend.transport.link import PeerLink
from rankup.backend.transport.schedule import NotForCore, combine_step, copy_step, raise_for, steps_of

MOST_DIRECT = 16
"""More ranks of one host than this form a ring, which needs two links where they would need one to each."""

_ALIGNMENT = 64  # A cache line, and a multiple of every element size.
_MOST_COMPILED = 128  # A small call's holds up to 32 KiB for each neighbour in the tree.
NO_DATA = memoryview(bytearray())


class Compiled(NamedTuple):
    schedule: core.Schedule
    algorithm: str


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
        self.compiled: dict[CallSignature, Compiled | None] = {}
        self._uses_core = uses_core
        self._notes: list[list[core.Step]] | None = None
        self._watch = watch
        self._scratch = NO_DATA

    def begin(self, call: CallSignature, number: int) -> None:
        self.stamp[:], self.agreed = call.stamp(number), False

    def run(self, transfers: Sequence[Transfer]) -> None:
        if self._notes is not None:
            self._notes.append(steps_of(transfers))
        elif not self._uses_core:
            exchange(transfers, self._watch)
        else:
            try:
                schedule = core.Schedule([steps_of(transfers)], NO_DATA)
            except NotForCore:
                schedule = None
            if schedule:
                raise_for(*schedule.run(NO_DATA, self._watch))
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
        elif self._uses_core and combine.kernel:
            combine.kernel(left, right, out)
        else:
            combine.in_python(left, right, out)

    def run_compiled(self, call: CallSignature, data: memoryview, algorithm: Callable[[], str]) -> str:
        """Do as `algorithm()`, which is the whole of `call`, and touches no tensor but `data`."""
        if not self._uses_core:
            return algorithm()
        if call not in self.compiled:
            if len(self.compiled) >= _MOST_COMPILED:
                del self.compiled[next(iter(self.compiled))]
            self.compiled[call] = self._compile(data, algorithm)
        if (compiled := self.compiled[call]) is None:
            return algorithm()
        raise_for(*compiled.schedule.run(data, self._watching(compiled.schedule)))
        return compiled.algorithm

    def resume(self, schedule: core.Schedule) -> None:
        raise_for(*schedule.resume(self._watching(schedule)))

    def _compile(self, data: memoryview, algorithm: Callable[[], str]) -> Compiled | None:
        self._notes = []
        try:
            name = algorithm()
            return Compiled(core.Schedule(self._notes, data), name)
        except NotForCore:
            return None
        finally:
            self._notes, self.agreed = None, False

    def _watching(self, schedule: core.Schedule) -> Watch:
        def watch(idle: float, awaited: list[int]) -> None:
            self.agreed = schedule.has_checked()
            self._watch(idle, awaited)

        return watch

    def scratch(self, size: int) -> memoryview:
        """Memory that is valid until the next call of this method."""
        if len(self._scratch) < size:
            self._scratch = memoryview(bytearray(size))
        return self._scratch[:size]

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
