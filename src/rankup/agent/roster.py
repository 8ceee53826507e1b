"""The job's present ranks on this host, by world and number."""

from __future__ import annotations

from rankup.agent.ranks import MonitoredRank
from rankup.job.snapshots import kind_of


class Roster:
    def __init__(self) -> None:
        self._ranks: dict[tuple[str, int], MonitoredRank] = {}

    def all(self) -> list[MonitoredRank]:
        return [self._ranks[key] for key in sorted(self._ranks)]

    def alive(self) -> list[MonitoredRank]:
        return [rank for rank in self.all() if not rank.phase.has_exited]

    def add(self, rank: MonitoredRank) -> bool:
        """Returns whether its world has started again. The ranks of the last start are then dropped."""
        # A world that starts again has a new store, or the same.
        of_its_kind = {world for world, _ in self._ranks if kind_of(world) == kind_of(rank.world)}
        over = of_its_kind - {each.world for each in self.alive()} - {rank.world}
        if (earlier := self._ranks.get((rank.world, rank.rank))) and earlier.phase.has_exited:
            over.add(rank.world)
        for each in self.all():
            if each.world in over and each.phase.has_exited:
                self.remove(each)
        self._ranks[rank.world, rank.rank] = rank
        return bool(over)

    def remove(self, rank: MonitoredRank) -> None:
        if self._ranks.get((rank.world, rank.rank)) is rank:
            del self._ranks[rank.world, rank.rank]
