"""How a node gets back to node 0 after their connection has broken."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.handshake import HandshakeError, greet_node_0
from rankup.control.link import NodeLink
from rankup.control.messages import OPENING, REPLY, Reconnect, Reconnected
from rankup.job.nodes import Contact

_TIMEOUT = 3.0
_LONGEST_PAUSE = 30.0


async def keep_connected(
    link: NodeLink, host: str, ports: Callable[[], Sequence[int]], key: str, node: int
) -> None:
    """Dial node 0 whenever `link` is down, until it has left."""
    while await link.is_down.wait() and link.contact is not Contact.LEFT:
        for port in ports():
            with contextlib.suppress(HandshakeError, *BROKEN):
                await asyncio.wait_for(_dial(link, host, port, Reconnect(key, node, link.received)), _TIMEOUT)
                break
        await asyncio.sleep(min(0.05 + link.unheard_for / 20, _LONGEST_PAUSE))


def answer(link: NodeLink, channel: Channel, request: Reconnect) -> None:
    """On node 0, once it knows the caller for one of its nodes."""
    channel.send(REPLY, Reconnected(link.received))
    link.attach(channel, request.received)


async def _dial(link: NodeLink, host: str, port: int, request: Reconnect) -> None:
    channel = Channel(*await asyncio.open_connection(host, port))
    try:
        channel.writer.write(framing.CONTROL_OPENING)
        if await channel.reader.readexactly(len(framing.NODE_0_ANSWER)) != framing.NODE_0_ANSWER:
            raise framing.WireError("not node 0 of a job")
        await greet_node_0(channel)
        channel.send(OPENING, request)
        if not isinstance(reply := await channel.expect(REPLY, framing.STRANGER_LIMIT), Reconnected):
            raise framing.WireError("not taken back")
        link.attach(channel, reply.received)
    except BaseException:
        channel.close()
        raise
