"""For ranks that cannot reach each other: both dial the leader, which joins the two connections."""

from __future__ import annotations

import os
import socket

from rankup.wire import framing
from rankup.wire.layout import split_address

# KEY@HOST:PORT. The key is made for each job, and keeps strangers from pairing with a rank.
VARIABLE = "RANKUP_RELAY"
JOINED = b"\x01"


def available() -> bool:
    return bool(os.environ.get(VARIABLE))


def connect(pair: str, timeout: float) -> socket.socket:
    """Return a blocking socket to whoever calls this with the same `pair`. Raises OSError."""
    key, _, address = os.environ[VARIABLE].partition("@")
    link = socket.create_connection(split_address(address, 0), timeout)
    try:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(framing.RELAY_OPENING + framing.pack({"kind": "relay", "body": [key, pair]}))
        if link.recv(1) != JOINED:
            raise ConnectionError(f"the relay at {address} turned this rank away")
    except OSError:
        link.close()
        raise
    link.settimeout(None)
    return link
