"""All-to-all, even or not.

No rank knows all the sizes, so the digest cannot cover them. Instead each rank hashes what it will send to
and expects from each peer, and the opening combines the hashes with XOR. Every size is hashed once by its
sender and once by its receiver: the result is zero if they all agree. Two ranks then have the same hash, so
theirs is in the digest after all.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence

from rankup.backend.algorithms import opening
from rankup.backend.algorithms.context import GroupContext
from rankup.backend.reduction import BITWISE_XOR
from rankup.backend.transport.exchange import Receive, Send, Transfer

_HASH_BYTES = 16


def all_to_all(context: GroupContext, inputs: Sequence[memoryview], outputs: Sequence[memoryview]) -> str:
    if context.size != 2:
        sizes = hash_sizes(context.rank, tuple(map(len, inputs)), tuple(map(len, outputs)))
        context.compare(opening.carry(context, memoryview(sizes), BITWISE_XOR), opening.ZEROS[:_HASH_BYTES])
    # Two ranks with nothing for each other need no link.
    transfers: list[Transfer] = [
        Send(context.links[peer], inputs[peer]) for peer in context.peers if inputs[peer]
    ]
    transfers += [
        Receive(context.links[peer], outputs[peer]) for peer in reversed(context.peers) if outputs[peer]
    ]
    opening.agree_and_run(context, transfers)
    context.copy(outputs[context.rank], inputs[context.rank])
    return "direct"


@functools.lru_cache(maxsize=64)
def hash_sizes(rank: int, sent: tuple[int, ...], expected: tuple[int, ...]) -> bytes:
    total = 0
    for peer, (out, back) in enumerate(zip(sent, expected, strict=True)):
        for edge in ((rank, peer, out), (peer, rank, back)):
            total ^= int.from_bytes(
                hashlib.blake2b(b"%d %d %d" % edge, digest_size=_HASH_BYTES).digest(), "big"
            )
    return total.to_bytes(_HASH_BYTES, "big")
