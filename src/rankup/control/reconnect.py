"""How a node gets back to node 0 after their connection has broken, or learns that there is none."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.handshake import HandshakeError, greet_node_0
from rankup.control.link import NodeLink
from rankup.control.messages import OPENING, REPLY, OtherJob, Reconnect, Reconnected
from rankup.host import background
from rankup.job.nodes import Contact

_TIMEOUT = 3.0
_LONGEST_PAUSE = 2.0


async def keep_connected(
    link: NodeLink, address: str, name: str, ports: Callable[[], Sequence[int]], key: str, node: int
) -> None:
    """Dial node 0 whenever `link` is down, until it has left. `name` led to its `address` at the start."""

    async def call(host: str) -> Contact:
        answers = []
        for port in ports():
            answers.append(await _dial(link, host, port, Reconnect(key, node, link.received)))
            if answers[-1] in (Contact.CONNECTED, Contact.LEFT):
                return answers[-1]
        return Contact.SILENT if Contact.SILENT in answers else Contact.HUNG_UP

    lookup: Future[list[str]] | None = None
    while await link.is_down.wait() and link.contact is not Contact.LEFT:
        found = await call(address)
        if found in (Contact.SILENT, Contact.HUNG_UP):
            # A pod that replaces node 0 has its name, and another address. A name server may hang.
            lookup = lookup or background.start(partial(_addresses, name))
            if lookup.done():
                addresses, lookup = lookup.result(), None
                if addresses and address not in addresses and await call(addresses[0]) is Contact.LEFT:
                    found = Contact.LEFT
        if link.is_down.is_set() and found in (Contact.HUNG_UP, Contact.LEFT):
            link.become(found)
        await asyncio.sleep(min(0.05 + link.unheard_for / 20, _LONGEST_PAUSE))


def answer(link: NodeLink, channel: Channel, request: Reconnect) -> None:
    """On node 0, once it knows the caller for one of its nodes."""
    channel.send(REPLY, Reconnected(link.received))
    link.attach(channel, request.received)


async def _dial(link: NodeLink, host: str, port: int, request: Reconnect) -> Contact:
    """`HUNG_UP` if nothing listens there, and `LEFT` if node 0 of another job does."""
    try:
        is_ours = await asyncio.wait_for(_ask_back(link, host, port, request), _TIMEOUT)
    except ConnectionRefusedError:
        return Contact.HUNG_UP
    except HandshakeError:
        return Contact.LEFT
    except BROKEN:
        return Contact.SILENT
    return Contact.CONNECTED if is_ours else Contact.LEFT


async def _ask_back(link: NodeLink, host: str, port: int, request: Reconnect) -> bool:
    channel = Channel(*await asyncio.open_connection(host, port))
    try:
        channel.writer.write(framing.CONTROL_OPENING)
        if await channel.reader.readexactly(len(framing.NODE_0_ANSWER)) != framing.NODE_0_ANSWER:
            raise framing.WireError("not node 0 of a job")
        await greet_node_0(channel)
        channel.send(OPENING, request)
        reply = await channel.expect(REPLY, framing.STRANGER_LIMIT)
        if isinstance(reply, OtherJob):
            channel.close()
            return False
        if not isinstance(reply, Reconnected):
            raise framing.WireError("not taken back")
        link.attach(channel, reply.received)
    except BaseException:
        channel.close()
        raise
    return True


def _addresses(name: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []
