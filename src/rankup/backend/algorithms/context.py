"""A group as the algorithms see it: its links, and its shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Transfer, Watch, exchange
from rankup.backend.transport.link import PeerLink

MOST_DIRECT = 16
"""More ranks of one host than this form a ring, which needs two links where they would need one to each."""

_ALIGNMENT = 64  # A cache line, and a multiple of every element size.


class GroupContext:
    def __init__(self, topology: Topology, links: dict[int, PeerLink], watch: Watch) -> None:
        self.rank, self.size = topology.rank, topology.size
        self.hosts, self.host = topology.hosts, topology.host
        self.parent, self.children = topology.parent, topology.children
        self.links = links
        # Host by host, so that a ring or chain enters and leaves each host once.
        self.order = [member for host in self.hosts for member in host]
        # Each rank starts with another peer, so that they do not all crowd the same one.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

        self.stamp = b""  # Of the call in progress.
        self.agreed = True
        self._watch = watch
        self._scratch = memoryview(b"")

    def run(self, transfers: Iterable[Transfer]) -> None:
        exchange(transfers, self._watch)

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
