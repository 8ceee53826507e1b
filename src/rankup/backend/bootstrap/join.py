"""The steps of the bootstrap, in order."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import secrets
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rankup.backend.bootstrap import addresses, roster
from rankup.backend.bootstrap.mesh import Mesh
from rankup.backend.bootstrap.roster import Card
from rankup.backend.errors import GroupError, PeerLostError, PeerTimeoutError
from rankup.backend.settings import Settings
from rankup.backend.transport.exchange import Receive, Send, exchange
from rankup.backend.transport.link import Link, LinkClosed
from rankup.phrases import name_numbers

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# Once the roster is out, every rank is listening: a link that takes this long will not come.
_DIAL_SECONDS = 30.0
_DESCRIPTORS_PER_PEER = 16
_PROCESS = secrets.token_hex(8)
_LEADER = struct.Struct("!I")


@dataclass(frozen=True)
class Connections:
    """Indexed by rank in the group. `leaders` has the lowest rank that each one shares memory with."""

    cards: tuple[Card, ...]
    collectives: dict[int, Link]
    messages: dict[int, Link]
    leaders: tuple[int, ...]


def join(
    store: Store, rank: int, ranks: Sequence[int], group: str, timeout: float, settings: Settings
) -> Connections:
    """Connect to the other members of a group. This process is the global rank `ranks[rank]`."""
    card = _card(ranks[rank], len(ranks))
    if len(ranks) == 1:
        return Connections((card,), {}, {}, (0,))
    _make_room_for_descriptors(len(ranks))
    patience = min(timeout, _DIAL_SECONDS + len(ranks) / 10)
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(_listen_on_tcp())]
        card = replace(
            card, addresses=addresses.own_addresses(settings.interfaces), port=listeners[0].getsockname()[1]
        )
        if settings.shared_memory:
            with contextlib.suppress(OSError):
                doorbell = f"rankup-{card.nonce}"
                listeners.append(stack.enter_context(_listen_on_unix(doorbell)))
                card = replace(card, doorbell=doorbell)
        members = roster.gather(store, card, ranks, group, timeout)
        try:
            # In a thread of its own, since the caller's may already run an event loop, as in a notebook.
            with ThreadPoolExecutor(1, "rankup-bootstrap") as thread:
                connecting = Mesh(members, rank, settings, patience).connect(listeners)
                collectives, messages = thread.submit(asyncio.run, connecting).result()
            try:
                leaders = _exchange_leaders(collectives, rank, members.cards, group, 2 * patience)
            except GroupError:
                for link in (*collectives.values(), *messages.values()):
                    link.close()
                raise
        except PeerLostError as error:
            raise roster.read_failure(store, members) or error from None
        except GroupError as error:
            roster.post_failure(store, members, error)
            raise
    return Connections(members.cards, collectives, messages, leaders)


def _card(rank: int, size: int) -> Card:
    pid = os.getpid()
    return Card(rank, size, socket.gethostname(), pid, f"{_PROCESS}/{pid}", addresses.network_identity())


def _listen_on_tcp() -> socket.socket:
    with contextlib.suppress(OSError, ValueError):
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=4096)


def _listen_on_unix(name: str) -> socket.socket:
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=4096)


def _make_room_for_descriptors(size: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        needed = len(os.listdir("/proc/self/fd")) + _DESCRIPTORS_PER_PEER * size
        if soft < 2 * needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, hard), hard))


def _exchange_leaders(
    links: dict[int, Link], rank: int, cards: tuple[Card, ...], group: str, patience: float
) -> tuple[int, ...]:
    def watch(idle: float, awaited: list[int]) -> None:
        if idle > patience:
            raise PeerTimeoutError(
                f"rankup: timed out after {patience:g} s in the start of group {group}: "
                f"{name_numbers('rank', (cards[peer].rank for peer in awaited))} did not answer"
            )

    leader = min([rank, *(peer for peer, link in links.items() if link.shares_memory)])
    told = [memoryview(bytearray(_LEADER.pack(leader))) for _ in cards]
    sends = [Send(link, told[rank]) for link in links.values()]
    try:
        exchange([*sends, *(Receive(link, told[peer]) for peer, link in links.items())], watch)
    except LinkClosed as closed:
        lost = cards[closed.peer]
        raise PeerLostError(
            f"rankup: rank {lost.rank} ({lost.host}, pid {lost.pid}) died before the end of "
            f"the start of group {group}"
        ) from None
    return tuple(_LEADER.unpack(data)[0] for data in told)
