"""A group's shape: its hosts, and the tree that spans it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

FAN_OUT = 8
MOST_SMALL = 8
"""Up to this many ranks, every pair is connected from the start. A larger group begins with its tree."""


class Topology:
    def __init__(self, rank: int, places: Sequence[Hashable]) -> None:
        """Ranks with equal `places` share memory, and are called a host."""
        self.rank = rank
        self.size = len(places)
        self.is_small = self.size <= MOST_SMALL
        by_place: dict[Hashable, list[int]] = {}
        for member, place in enumerate(places):
            by_place.setdefault(place, []).append(member)
        self.hosts = list(by_place.values())
        self.host = by_place[places[rank]]

        # A tree inside each host, and one over the hosts' first ranks.
        self._parents: dict[int, int] = {}
        self.children: list[int] = []
        for members in (*self.hosts, [host[0] for host in self.hosts]):
            for index, member in enumerate(members[1:]):
                self._parents[member] = members[index // FAN_OUT]
                if self._parents[member] == rank:
                    self.children.append(member)
        self.parent = self._parents.get(rank)

        in_tree = self.children if self.parent is None else [self.parent, *self.children]
        self.neighbours = [peer for peer in range(self.size) if peer != rank] if self.is_small else in_tree

    def first_peers(self) -> list[int]:
        """Whom to connect to at the start. The ring of hosts is in it, so that a blocked path shows then."""
        heads, peers = [host[0] for host in self.hosts], set(self.neighbours)
        if self.rank in heads:
            index = heads.index(self.rank)
            peers |= {heads[index - 1], heads[(index + 1) % len(heads)]}
        return sorted(peers - {self.rank})

    def step(self, source: int, target: int) -> int:
        """The neighbour of `source` on the way to `target`."""
        if self.is_small:
            return target
        below = target
        while below in self._parents:
            if self._parents[below] == source:
                return below
            below = self._parents[below]
        return self._parents[source]
