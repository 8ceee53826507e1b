"""Who comes late to the collectives of a group, among ranks that should come together.

All ranks take equally long over a step, since they wait for each other. Only their arrivals differ.
"""

from __future__ import annotations

import heapq
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rankup.job.profiles import Arrivals, RankProfile

_PARTS, _PEERS = 4, 4
# A delay of rank 0's is its extra work if it is this much longer than those that recur within the round.
_EXTRA_WORK = 3.0


@dataclass(frozen=True)
class Lateness:
    """One member of one group, beside its peers.

    `lags` has how many collectives it is behind, in each quarter of the round. Where each blocks, that is
    the share of the time that the others wait for it. Where they do not, it is more.
    """

    group: str
    # Without the extra work of rank 0, and with it.
    lags: tuple[float, ...]
    gross_lags: tuple[float, ...]
    # Some of the members that were on time.
    peers: tuple[int, ...]

    @property
    def lag(self) -> float:
        return sum(self.gross_lags) / len(self.gross_lags)


def lateness(
    profiles: Mapping[int, RankProfile], starts: Mapping[int, float], resolution: float
) -> dict[int, list[Lateness]]:
    """By rank. `starts` has each profile's start on one clock. Less than `resolution` seconds is on time."""
    groups: defaultdict[str, dict[int, Arrivals]] = defaultdict(dict)
    for rank, profile in profiles.items():
        for arrivals in profile.arrivals:
            groups[arrivals.group][rank] = arrivals
    pipelines, found = _pipelines(profiles), defaultdict(list)
    whole = max(profiles, default=0) + 1 if any(each.transfers for each in profiles.values()) else None
    for members in groups.values():
        holds_all = whole is not None and next(iter(members.values())).size >= whole
        # The stages of a pipeline wait for each other by design.
        if not holds_all and len({pipelines.get(rank, rank) for rank in members}) == len(members) > 1:
            for rank, late in _compare(members, starts, resolution):
                found[rank].append(late)
    return found


def _pipelines(profiles: Mapping[int, RankProfile]) -> dict[int, int]:
    """For each rank that sends or receives, one rank that stands for all that it is linked to."""
    links: defaultdict[int, list[int]] = defaultdict(list)
    for rank, profile in profiles.items():
        for partner in profile.partners or ():
            links[rank].append(partner)
            links[partner].append(rank)
    pipelines: dict[int, int] = {}
    for first in links:
        reached = [first]
        while reached:
            if (rank := reached.pop()) not in pipelines:
                pipelines[rank] = first
                reached += links[rank]
    return pipelines


def _compare(
    members: Mapping[int, Arrivals], starts: Mapping[int, float], resolution: float
) -> Iterator[tuple[int, Lateness]]:
    block = max(each.block for each in members.values())
    first = max(-(-each.first * each.block // block) for each in members.values())
    end = min((each.first + len(each.times)) * each.block // block for each in members.values())
    if end <= first:
        return
    gross = {
        rank: [starts[rank] + at for at in _in_blocks(each, block, first, end)]
        for rank, each in members.items()
    }
    bursts = _bursts([max(column) for column in zip(*gross.values(), strict=True)])
    times = {**gross, 0: _without_extra_work(gross, bursts)} if 0 in gross else gross
    half = (len(times) + 1) // 2
    early = heapq.nsmallest(half + 1, times, key=lambda rank: sum(times[rank]))[-_PEERS - 1 :]
    columns = [sorted(column) for column in zip(*times.values(), strict=True)]
    bounds = sorted({bursts[(len(bursts) - 1) * part // _PARTS] for part in range(_PARTS + 1)})
    parts = list(itertools.pairwise(bounds))
    for rank, arrivals in members.items():
        peers = tuple(each for each in early if each != rank)[: len(early) - 1]
        usual = list(map(_median_without, columns, times[rank]))
        rate = members[peers[0]].per_second
        lags = _lags(times[rank], usual, parts, rate, resolution)
        gross_lags = lags if rank else _lags(gross[rank], usual, parts, rate, resolution)
        yield rank, Lateness(arrivals.group, lags, gross_lags, peers)


def _median_without(ordered: Sequence[float], own: float) -> float:
    low, high = (len(ordered) - 2) // 2, (len(ordered) - 1) // 2
    return (ordered[low + (own <= ordered[low])] + ordered[high + (own <= ordered[high])]) / 2


def _bursts(times: Sequence[float]) -> list[int]:
    """The bounds of the blocks that come together, as in one backward pass, and are one piece of evidence."""
    gap = (times[-1] - times[0]) / len(times) / 2
    return [0, *(at for at in range(1, len(times)) if times[at] - times[at - 1] > gap), len(times)]


def _without_extra_work(times: Mapping[int, list[float]], bursts: Sequence[int]) -> list[float]:
    """Rank 0's arrivals. It saves or evaluates now and then, whatever those functions are called."""
    others = list(map(statistics.median, zip(*(each for rank, each in times.items() if rank), strict=True)))
    delays = [own - theirs for own, theirs in zip(times[0], others, strict=True)]
    longest = sorted([0.0, *(max(map(abs, delays[a:b])) for a, b in itertools.pairwise(bursts))])
    recurring = longest[-3 if len(longest) > 5 else -2]
    return [at + delay * (delay <= _EXTRA_WORK * recurring) for at, delay in zip(others, delays, strict=True)]


def _lags(
    own: Sequence[float], usual: Sequence[float], parts: list[tuple[int, int]], rate: float, resolution: float
) -> tuple[float, ...]:
    delays = [mine - theirs for mine, theirs in zip(own, usual, strict=True)]
    if abs(sum(delays)) < resolution * len(delays):
        rate = 0.0
    return tuple(round(rate * sum(delays[a:b]) / (b - a), 3) for a, b in parts)


def _in_blocks(arrivals: Arrivals, block: int, first: int, end: int) -> Sequence[float]:
    parts = block // arrivals.block
    times = arrivals.times[first * parts - arrivals.first : end * parts - arrivals.first]
    return (
        times if parts == 1 else [sum(times[at : at + parts]) / parts for at in range(0, len(times), parts)]
    )
