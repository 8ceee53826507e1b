"""Who comes late to the collectives of a group, among ranks that should come together.

All ranks take equally long over a step, since they wait for each other. Only their arrivals differ.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rankup.job.profiles import Arrivals, RankProfile

_PEERS = 4


@dataclass(frozen=True)
class Lateness:
    """One member of one group, beside the member in the middle.

    `lag` is how many collectives it is behind, on average. Where each blocks, that is the share of the time
    that the others wait for it. Where they do not, it is more.
    """

    group: str
    lag: float
    # The same for its median collective. A few long pauses do not show in it.
    usual_lag: float
    # Some of the members that were on time.
    peers: tuple[int, ...]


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
    times = {rank: _in_blocks(each, block, first, end) for rank, each in members.items()}
    means = {rank: starts[rank] + sum(each) / len(each) for rank, each in times.items()}
    early = sorted(means, key=means.__getitem__)[: (len(means) + 1) // 2]
    middle, peers = early[-1], tuple(early[-_PEERS:])
    group, rate = members[middle].group, members[middle].per_second
    on_time = Lateness(group, 0.0, 0.0, peers)
    for rank, mean in means.items():
        if mean - means[middle] < resolution:
            yield rank, on_time
        else:
            usual = statistics.median(a - b for a, b in zip(times[rank], times[middle], strict=True))
            usual += starts[rank] - starts[middle]
            yield rank, Lateness(group, (mean - means[middle]) * rate, usual * rate, peers)


def _in_blocks(arrivals: Arrivals, block: int, first: int, end: int) -> Sequence[float]:
    parts = block // arrivals.block
    times = arrivals.times[first * parts - arrivals.first : end * parts - arrivals.first]
    return (
        times if parts == 1 else [sum(times[at : at + parts]) / parts for at in range(0, len(times), parts)]
    )
