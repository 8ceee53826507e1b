"""How a node gets back to its leader after their connection has broken."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankup import records
from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.handshake import Refused, greet_leader
from rankup.control.link import Link

KIND = "reconnect"
_TIMEOUT = 3.0
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class Request:
    """`key` is the job's own. `received` counts the leader's messages that the node has."""

    key: str
    node: int
    received: int


async def keep_connected(
    link: Link, host: str, ports: Callable[[], Sequence[int]], key: str, node: int
) -> None:
    """Dial the leader whenever `link` is down, until it has left."""
    while await link.is_down.wait() and not link.has_left:
        for port in ports():
            with contextlib.suppress(Refused, *BROKEN):
                await asyncio.wait_for(_dial(link, host, port, Request(key, node, link.received)), _TIMEOUT)
                break
        await asyncio.sleep(min(0.05 + (time.monotonic() - link.heard_at) / 20, _LONGEST_PAUSE))


def answer(link: Link, channel: Channel, request: Request) -> None:
    """On the leader, once it knows the caller for one of its nodes."""
    channel.send(KIND, link.received)
    link.attach(channel, request.received)


async def _dial(link: Link, host: str, port: int, request: Request) -> None:
    channel = Channel(*await asyncio.open_connection(host, port))
    try:
        channel.writer.write(framing.CONTROL_OPENING)
        if await channel.reader.readexactly(len(framing.LEADER_ANSWER)) != framing.LEADER_ANSWER:
            raise framing.WireError("not a leader")
        await greet_leader(channel)
        channel.send(KIND, request)
        link.attach(channel, records.decode(int, (await channel.receive(framing.STRANGER_LIMIT))[1]))
    except BaseException:
        channel.close()
        raise
