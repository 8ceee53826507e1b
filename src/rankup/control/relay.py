"""For ranks that cannot reach each other: their streams pass through node 0's one port.

A rank calls its node's `Gateway`, which carries all of that node's streams over one connection, the trunk.
At the other end node 0's `Switch` joins the two streams that were opened under one name.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket

from rankup.control import framing
from rankup.control.gateway import JOINED, Gateway
from rankup.job.spec import join_address, split_address

# KEY@HOST:PORT@GATEWAY. The key is made for each job, and keeps strangers from pairing with a rank.
VARIABLE = "RANKUP_RELAY"

_gateway = functools.cache(Gateway)
os.register_at_fork(after_in_child=_gateway.cache_clear)


def environment(key: str, address: tuple[str, int]) -> dict[str, str]:
    """What ranks need to relay through node 0 at `address`. This process becomes their gateway."""
    name = ""
    with contextlib.suppress(OSError):  # Most jobs never relay, and must not fail for this.
        name = _gateway(key, address).name
    return {VARIABLE: f"{key}@{join_address(*address)}@{name}"}


def available() -> bool:
    return bool(os.environ.get(VARIABLE))


async def connect(pair: str) -> socket.socket:
    """Return a non-blocking socket to whoever calls this with the same `pair`. Raises OSError."""
    key, address, name = [*os.environ[VARIABLE].split("@"), "", ""][:3]
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.setblocking(False)
        try:
            link.connect(f"\0{name}")
        except ConnectionRefusedError:  # The launcher has put this rank on another host, or in a container.
            link.connect(f"\0{_gateway(key, split_address(address, 0)).name}")
        await loop.sock_sendall(link, framing.pack({"kind": "relay", "body": [key, pair]}))
        if await loop.sock_recv(link, 1) != JOINED:
            raise ConnectionError(f"the relay at {address} is out of reach, or turned this rank away")
        stack.pop_all()
    return link
