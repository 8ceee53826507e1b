"""Narrows a failure of many hosts down to those at fault, by trials of pairs that run side by side.

Two rounds do for a few bad hosts, however large the job. The search can then run on one pair, where a hang
costs half a minute and not five.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from rankup.preflight.repair import Repair, Repairs
from rankup.preflight.search import Search
from rankup.preflight.trial import Nodes, TrialOutcome
from rankup.report import Measurement

_ORDERS: dict[int, list[Sequence[int]]] = {
    3: [(0, 1), (0, 2), (1, 2)],
    4: [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)],
}


@dataclass(frozen=True)
class Location:
    """`sample` are a few nodes that show the `failure`, if any do. `healthy` is the speed of a good pair."""

    at_fault: Nodes = ()
    sample: Nodes = ()
    failure: TrialOutcome | None = None
    healthy: Measurement | None = None

    def search_whole_job(
        self, search: Search, candidates: Sequence[Repair], given: Repairs, suspects: Collection[str]
    ) -> Repairs | None:
        """`given` is what cured the sample, and has been made as mild as it can be."""
        given = tuple(replace(each, milder=()) for each in given)
        narrow = tuple(each.limited_to(self.at_fault) for each in given)
        if narrow != given and search.outcome(narrow).passed:
            given = narrow
        # Pairs that pass are a sign that the fault has gone, and one trial tells.
        if not given and self.healthy and not search.keeps_failing(()):
            return ()
        return search.find(candidates, given, suspects)


def locate(hosts: Sequence[Nodes], attempt: Callable[[Sequence[Nodes]], Sequence[TrialOutcome]]) -> Location:
    """A host is at fault if it fails beside one that has passed. `attempt` runs groups of nodes."""
    if len(hosts) < 3:
        return Location()
    good: list[Nodes] = []
    failures: dict[Nodes, TrialOutcome] = {}
    healthy = None

    def run(pairs: Sequence[tuple[Nodes, Nodes]]) -> list[Nodes]:
        """Returns the first hosts of the pairs that fail."""
        nonlocal healthy
        groups = [tuple(sorted(one + other)) for one, other in pairs]
        failed = []
        for pair, group, outcome in zip(pairs, groups, attempt(groups), strict=True):
            if outcome.passed:
                good.extend(host for host in pair if host not in good)
                healthy = outcome.measurement
            else:
                failures[group] = outcome
                failed.append(pair[0])
        return failed

    # A few bad hosts can spoil every pair of a small job, so it gets to try the other ways to pair them.
    for order in _ORDERS.get(len(hosts), [range(len(hosts))]):
        if not good:
            run([(hosts[one], hosts[other]) for one, other in zip(order[::2], order[1::2], strict=False)])
    suspects = [host for host in hosts if host not in good]
    at_fault: list[Nodes] = []
    while good and suspects:
        pairs = list(zip(suspects, good, strict=False))
        suspects = suspects[len(pairs) :]
        at_fault += run(pairs)
    if good and not at_fault:
        # It takes more hosts than two, or one particular pair.
        return Location(healthy=healthy)
    sample, failure = failures.popitem()
    return Location(tuple(sorted(node for host in at_fault for node in host)), sample, failure, healthy)
