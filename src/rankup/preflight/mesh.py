"""Which nodes can open connections to which, and the simplest account of those that cannot."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rankup.preflight.inventory import Inventory
from rankup.preflight.messages import Dial, DialRequest, Listener
from rankup.preflight.rpc import NotCheckedError, PreflightRpc

Pair = tuple[int, int]

_ALL_PAIRS_UP_TO = 8


@dataclass(frozen=True)
class Isolation:
    """The nodes that accept no connection, those that can open none, and the failed links left over."""

    no_inbound: tuple[int, ...]
    no_outbound: tuple[int, ...]
    links: tuple[Pair, ...]


def pairs_to_test(count: int, exhaustive: bool = False) -> list[Pair]:
    """Each node calls, and is called by, six others at most: its ring neighbours and some far away."""
    if exhaustive or count <= _ALL_PAIRS_UP_TO:
        return list(itertools.permutations(range(count), 2))
    steps = sorted({1, 2, count // 2, count - count // 2, count - 2, count - 1})
    return [(source, (source + step) % count) for source in range(count) for step in steps]


def dial(
    rpc: PreflightRpc, inventory: Inventory, addresses: Mapping[int, str], exhaustive: bool = False
) -> dict[Pair, Dial]:
    """Test the nodes in `addresses`, all at once. What fails gets a second, more patient try."""
    everyone = range(len(inventory.members))
    optional_listener: Any = Listener | None
    listeners = rpc.ask("listen", optional_listener, [addresses.get(node, "") for node in everyone])
    if any(not listeners[node] or listeners[node].address != addresses[node] for node in addresses):
        raise NotCheckedError("a node listens on another address than it was asked to")
    nodes = list(addresses)
    pending = [(nodes[source], nodes[target]) for source, target in pairs_to_test(len(nodes), exhaustive)]
    results: dict[Pair, Dial] = {}
    for second_try in (False, True):
        targets = defaultdict(list)
        for source, target in pending:
            targets[source].append(target)
        parts = [
            DialRequest(tuple(listeners[each] for each in targets[node]), second_try) for node in everyone
        ]
        for source, calls in enumerate(rpc.ask("dial", list[Dial], parts)):
            results.update(
                ((source, target), call) for target, call in zip(targets[source], calls, strict=True)
            )
        if not (pending := [pair for pair in pending if not results[pair].passed]):
            break
    rpc.tell("listen", [""])
    return results


def isolate(results: Mapping[Pair, Dial]) -> Isolation:
    broken = {pair for pair, call in results.items() if not call.passed}
    working = results.keys() - broken
    no_inbound = {target for _, target in broken} - {target for _, target in working}
    left = {pair for pair in broken if pair[1] not in no_inbound}
    no_outbound = {source for source, _ in left} - {source for source, _ in working}
    # One failed call is a bad link, not a bad node.
    no_outbound = {node for node in no_outbound if sum(source == node for source, _ in left) > 1}
    return Isolation(
        tuple(sorted(no_inbound)),
        tuple(sorted(no_outbound)),
        tuple(sorted(p for p in left if p[0] not in no_outbound)),
    )
