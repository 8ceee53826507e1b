"""The collectives that have a root.

Broadcast and reduce use a wide tree while latency counts, and a pipelined chain for bandwidth. In gather
and scatter every byte passes the root's link whatever the way, so they go directly.
"""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening
from rankup.backend.algorithms.team import Team, blocks, tree
from rankup.backend.topology import FAN_OUT
from rankup.backend.transport.exchange import Combine, Receive, Reduce, Send, Transfer

_MOST_FOR_TREE = 256 * 1024
_BLOCK = 4 * 1024 * 1024


def broadcast(team: Team, data: memoryview, root: int) -> str:
    if len(data) <= opening.SMALL:
        if team.rank == root:
            opening.carry(team, data, opening.merge)
        else:
            data[:] = opening.carry(team, bytes(len(data)), opening.merge)
        return opening.name(team)
    name, parent, children = _place(team, root, len(data))
    receive = None if parent is None else Receive(team.links[parent], data)
    sends: list[Transfer] = [Send(team.links[child], data, after=receive) for child in children]
    opening.agree_and_run(team, [receive, *sends] if receive else sends)
    return name


def reduce(team: Team, data: memoryview, root: int, combine: Combine) -> str:
    """Only the root's `data` changes."""
    if len(data) <= opening.SMALL:
        result = opening.carry(team, data, combine)
        if team.rank == root:
            data[:] = result
        return opening.name(team)
    name, parent, children = _place(team, root, len(data))
    for block in blocks(len(data), _BLOCK):
        total, previous = data[block], None
        transfers: list[Transfer] = []
        for child in children:
            out = total if parent is None else team.scratch(len(total))
            previous = Reduce(team.links[child], out, total, combine, after=previous)
            transfers.append(previous)
            total = out
        if parent is not None:
            transfers.append(Send(team.links[parent], total, after=previous))
        opening.agree_and_run(team, transfers)
    return name


def gather(team: Team, own: memoryview, parts: Sequence[memoryview], root: int) -> str:
    if team.rank == root:
        parts[root][:] = own
        opening.agree_and_run(team, [Receive(team.links[peer], parts[peer]) for peer in team.peers])
    else:
        opening.agree_and_run(team, [Send(team.links[root], own)])
    return "direct"


def scatter(team: Team, parts: Sequence[memoryview], own: memoryview, root: int) -> str:
    if team.rank == root:
        opening.agree_and_run(team, [Send(team.links[peer], parts[peer]) for peer in team.peers])
        own[:] = parts[root]
    else:
        opening.agree_and_run(team, [Receive(team.links[root], own)])
    return "direct"


def _place(team: Team, root: int, size: int) -> tuple[str, int | None, list[int]]:
    name, fan_out = ("tree", FAN_OUT) if size <= _MOST_FOR_TREE else ("chain", 1)
    return name, *tree(team.order_from(root), team.rank, fan_out)
