"""For ranks that cannot reach each other: both dial the leader, which joins the two connections."""

from __future__ import annotations

import asyncio
import os
import socket

from rankup.control import framing
from rankup.job.spec import split_address

# KEY@HOST:PORT. The key is made for each job, and keeps strangers from pairing with a rank.
VARIABLE = "RANKUP_RELAY"
JOINED = b"\x01"


def available() -> bool:
    return bool(os.environ.get(VARIABLE))


async def connect(pair: str) -> socket.socket:
    """Return a non-blocking socket to whoever calls this with the same `pair`. Raises OSError."""
    key, _, address = os.environ[VARIABLE].partition("@")
    loop = asyncio.get_running_loop()
    link = await _open(*split_address(address, 0))
    try:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_sendall(
            link, framing.RELAY_OPENING + framing.pack({"kind": "relay", "body": [key, pair]})
        )
        if await loop.sock_recv(link, 1) != JOINED:
            raise ConnectionError(f"the relay at {address} turned this rank away")
    except BaseException:
        link.close()
        raise
    return link


async def _open(host: str, port: int) -> socket.socket:
    # A transport would read on past the relay's answer, so it only dials.
    transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, host, port)
    link: socket.socket = transport.get_extra_info("socket").dup()
    transport.close()
    link.setblocking(False)
    return link
