"""The collectives that have a root.

Broadcast and reduce use a wide tree while latency counts, and a pipelined chain for bandwidth. In gather
and scatter every byte passes the root's link whatever the way, so they go directly.
"""

from __future__ import annotations

from collections.abc import Sequence

from rankup.backend.algorithms import opening
from rankup.backend.algorithms.context import SCRATCH, GroupContext, blocks, tree
from rankup.backend.topology import FAN_OUT
from rankup.backend.transport.exchange import Combine, Receive, Reduce, Send, Transfer

_MOST_FOR_TREE = 256 * 1024
_BLOCK = SCRATCH // 2


def broadcast(context: GroupContext, data: memoryview, root: int) -> str:
    if opening.carries(context, len(data)):
        if context.rank == root:
            opening.carry(context, data, opening.MERGE)
        else:
            context.copy(data, opening.carry(context, opening.ZEROS[: len(data)], opening.MERGE))
        return opening.name(context)
    name, parent, children = _place(context, root, len(data))
    receive = None if parent is None else Receive(context.links[parent], data)
    sends: list[Transfer] = [Send(context.links[child], data, after=receive) for child in children]
    opening.agree_and_run(context, [receive, *sends] if receive else sends)
    return name


def reduce(context: GroupContext, data: memoryview, root: int, combine: Combine) -> str:
    """Only the root's `data` changes."""
    if opening.carries(context, len(data)):
        result = opening.carry(context, data, combine)
        if context.rank == root:
            context.copy(data, result)
        return opening.name(context)
    name, parent, children = _place(context, root, len(data))
    for block in blocks(len(data), _BLOCK):
        total, previous = data[block], None
        transfers: list[Transfer] = []
        for child in children:
            out = total if parent is None else context.scratch("sums", SCRATCH)[: len(total)]
            previous = Reduce(context.links[child], out, total, combine, after=previous)
            transfers.append(previous)
            total = out
        if parent is not None:
            transfers.append(Send(context.links[parent], total, after=previous))
        opening.agree_and_run(context, transfers)
    return name


def gather(context: GroupContext, own: memoryview, parts: Sequence[memoryview], root: int) -> str:
    if context.rank == root:
        context.copy(parts[root], own)
        opening.agree_and_run(context, [Receive(context.links[peer], parts[peer]) for peer in context.peers])
    else:
        opening.agree_and_run(context, [Send(context.links[root], own)])
    return "direct"


def scatter(context: GroupContext, parts: Sequence[memoryview], own: memoryview, root: int) -> str:
    if context.rank == root:
        opening.agree_and_run(context, [Send(context.links[peer], parts[peer]) for peer in context.peers])
        context.copy(own, parts[root])
    else:
        opening.agree_and_run(context, [Receive(context.links[root], own)])
    return "direct"


def _place(context: GroupContext, root: int, size: int) -> tuple[str, int | None, list[int]]:
    name, fan_out = ("tree", FAN_OUT) if size <= _MOST_FOR_TREE else ("chain", 1)
    return name, *tree(context.order_from(root), context.rank, fan_out)
