"""Tells a slow part from an unlucky one, with no baseline but its peers.

All parts are timed pass after pass. A part gains a point each time that it is far behind its peers of that
pass, and loses one or two otherwise. It is cleared, or becomes a suspect, once its points reach a limit.
Noise strikes a part and its peers alike, so a sound part's points drift down however noisy the machines are.
The suspects start again from zero after a pause, apart from each other, and with a higher limit.
"""

from __future__ import annotations

import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from rankup.preflight.parts import Part, rounds

# Shares of the peers' speed. Half speed is well below the first, and the spread of sound hardware above.
_SLOW, _SOUND = 0.7, 0.85
# How many cleared parts are timed beside those still in doubt.
_REFERENCES = 3
# Parts that are timed together may compete for a switch or, as containers, for a machine.
_SPREAD = 8

# Times the parts of one round, in the pass with that number.
Timer = Callable[[Sequence[Part], int], Sequence[float]]


@dataclass(frozen=True)
class _Limits:
    slow: int
    cleared: int
    passes: int


_FIRST, _SECOND = _Limits(3, -4, 10), _Limits(8, -5, 24)


@dataclass
class Tally:
    """One part's speeds in one measurement, and its peers' in the same passes."""

    speeds: list[float] = field(default_factory=list)
    peers: list[float] = field(default_factory=list)
    points: int = 0
    slow: bool = False

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def peers_speed(self) -> float | None:
        return statistics.median(self.peers) if self.peers else None

    def add(self, speed: float, peers: float) -> None:
        self.speeds.append(speed)
        self.peers.append(peers)
        self.points += 1 if speed < _SLOW * peers else -1 if speed < _SOUND * peers else -2


def compare(lists: Sequence[Sequence[Part]], timer: Timer, pause: Callable[[], None]) -> dict[Part, Tally]:
    """Each part's last tally. The number of rounds does not depend on the size of the job."""
    tallies: dict[Part, Tally] = {}
    for parts in lists:
        tallies |= _measure(parts, (), timer, _FIRST)
    suspects = {part for part, tally in tallies.items() if tally.points > 0}
    if suspects:
        pause()
    # A slow CPU makes all that its host does look slow, so the rest of that host is left alone.
    starved: set[object] = set()
    for every in lists:
        parts = [part for part in every if starved.isdisjoint(end.host for end in part.ends)]
        cleared = [part for part in parts if part not in suspects]
        again = _measure([part for part in parts if part in suspects], cleared, timer, _SECOND)
        for part, tally in again.items():
            tally.slow = tally.points >= _SECOND.slow and tally.speed < _SLOW * (tally.peers_speed or 0)
            if tally.slow and part.kind == "cpu":
                starved.add(part.ends[0].host)
        tallies |= again
    return tallies


def _measure(
    parts: Sequence[Part], cleared: Sequence[Part], timer: Timer, limits: _Limits
) -> dict[Part, Tally]:
    tallies, sound, chance = {part: Tally() for part in parts}, _by_like(cleared), random.Random(0)
    for number in range(limits.passes):
        if not parts:
            break
        groups = _by_like(parts)
        references = {like: chance.sample(sound[like], min(len(sound[like]), _REFERENCES)) for like in groups}
        timed = [*parts, *(part for each in references.values() for part in each)]
        # There are many links, and in their own order they fill the fewest rounds.
        is_packed = limits is _FIRST and timed[0].kind == "link"
        if not is_packed:
            chance.shuffle(timed)
        speeds = {
            part: speed
            for together in rounds(timed, 1 if is_packed else _SPREAD)
            for part, speed in zip(together, timer(together, number), strict=True)
        }
        for like, group in groups.items():
            peers = _usual(
                [speeds[part] for part in references[like]], [speeds[part] for part in group], group[0]
            )
            for part in group:
                if peers is None:
                    tallies[part].speeds.append(speeds[part])
                    tallies[part].points = limits.cleared
                else:
                    tallies[part].add(speeds[part], peers)
            sound[like] += [part for part in group if tallies[part].points <= limits.cleared]
        parts = [part for part in parts if limits.cleared < tallies[part].points < limits.slow]
    return tallies


def _usual(references: Sequence[float], speeds: Sequence[float], example: Part) -> float | None:
    """The speed of a sound part. One slow host among three spoils two links in three."""
    if references:
        return statistics.median_low(references)
    if len(speeds) < 2:
        return None
    return sorted(speeds)[len(speeds) * 2 // 3 if example.kind == "link" else len(speeds) // 2]


def _by_like(parts: Sequence[Part]) -> defaultdict[Hashable, list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[part.like].append(part)
    return groups
