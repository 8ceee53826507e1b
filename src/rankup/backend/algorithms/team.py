"""A group as the algorithms see it: its links, and its shape."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rankup.backend.transport.exchange import Transfer, Watch, exchange
from rankup.backend.transport.link import Link

FAN_OUT = 8
_ALIGNMENT = 64  # A cache line, and a multiple of every element size.


class Team:
    def __init__(self, rank: int, links: dict[int, Link], leaders: Sequence[int], watch: Watch) -> None:
        self.rank = rank
        self.size = len(leaders)
        self.links = links
        by_leader: dict[int, list[int]] = {}
        for member, leader in enumerate(leaders):
            by_leader.setdefault(leader, []).append(member)
        self.hosts = list(by_leader.values())
        self.host = by_leader[leaders[rank]]
        # Host by host, so that a ring or chain enters and leaves each host once.
        self.order = [member for host in self.hosts for member in host]
        # Each rank starts with another peer, so that they do not all crowd the same one.
        self.peers = [(rank + step) % self.size for step in range(1, self.size)]

        self.parent, self.children = tree(self.host, rank, FAN_OUT)
        if self.parent is None:
            self.parent, other_hosts = tree([host[0] for host in self.hosts], rank, FAN_OUT)
            self.children += other_hosts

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
