"""The ranks of a deadlock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from rankup.diagnose.waits import Wait, WaitGraph

_Node = int | Wait
_MOST_SUSPECTS = 8


def deadlocked(graph: WaitGraph) -> set[int]:
    """The ranks that every cycle passes through, else all that are in one. Empty if there is no cycle.

    When one rank strays, each of the others waits for it and it for them, so only it is on every cycle.
    """
    edges: dict[_Node, set[_Node]] = {rank: {wait} for rank, wait in graph.first.items()}
    edges.update({wait: set(wait.missing) for wait in set(graph.first.values())})
    core = _cyclic(edges)
    ranks = {node for node in core if isinstance(node, int)}
    if not ranks or len(suspects := _one_cycle(core, min(ranks))) > _MOST_SUSPECTS:
        return ranks
    return {rank for rank in suspects if not _cyclic({**core, rank: set()})} or ranks


def _cyclic(edges: Mapping[_Node, set[_Node]]) -> dict[_Node, set[_Node]]:
    """Without the nodes that lead to no cycle, and those that no cycle leads to."""
    return _reversed(_without_dead_ends(_reversed(_without_dead_ends(edges))))


def _without_dead_ends(edges: Mapping[_Node, set[_Node]]) -> dict[_Node, set[_Node]]:
    left = {node: {each for each in targets if each in edges} for node, targets in edges.items()}
    sources = _reversed(left)
    ends = [node for node, targets in left.items() if not targets]
    for end in ends:
        del left[end]
        for source in sources.get(end, ()):
            left[source].remove(end)
            if not left[source]:
                ends.append(source)
    return left


def _reversed(edges: Mapping[_Node, set[_Node]]) -> dict[_Node, set[_Node]]:
    sources: defaultdict[_Node, set[_Node]] = defaultdict(set)
    for node, targets in edges.items():
        for target in targets:
            sources[target].add(node)
    return dict(sources)


def _one_cycle(core: Mapping[_Node, set[_Node]], rank: int) -> list[int]:
    path: dict[int, int] = {}
    while rank not in path:
        path[rank] = len(path)
        (wait,) = core[rank]
        rank = min(node for node in core[wait] if isinstance(node, int))
    return list(path)[path[rank] :]
