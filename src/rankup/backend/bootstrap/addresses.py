"""Which addresses a rank offers, and which of a peer's are worth dialling. Host names play no part."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket
from pathlib import Path

import psutil

from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.errors import UsageError

LOOPBACK = "127.0.0.1"


def network_identity() -> str:
    """Equal for two processes in one network namespace of one machine."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def own_addresses(interfaces: tuple[str, ...]) -> tuple[str, ...]:
    """Best first: in the order of `interfaces` if there are any, else the one that faces MASTER_ADDR."""
    known = psutil.net_if_addrs()
    if interfaces and not known.keys() & set(interfaces):
        raise UsageError(
            f"RANKUP_SOCKET_IFNAME names {', '.join(interfaces)}, but {socket.gethostname()} has only "
            f"{', '.join(known)}"
        )
    found = [
        entry.address
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in interfaces or known
        for entry in known.get(name, ())
        if entry.family == family and _leaves_the_host(entry.address)
    ]
    if not interfaces:
        _, facing = _route_to(os.environ.get("MASTER_ADDR", ""))
        found.sort(key=lambda address: address != facing)
    return tuple(found)


def candidates(own: RankEndpoint, peer: RankEndpoint, interfaces: tuple[str, ...]) -> list[str]:
    # An address that both hosts have, such as docker0's, would lead back to this one.
    found = [address for address in peer.addresses if address not in own.addresses]
    if peer.network == own.network:
        return [LOOPBACK, *found]
    if peer.rank == 0 and not interfaces:
        # Behind NAT, node 0 does not know the address by which the others reach it.
        address, _ = _route_to(os.environ.get("MASTER_ADDR", ""))
        if address and _leaves_the_host(address) and address not in (*found, *own.addresses):
            found.append(address)
    return found


def _leaves_the_host(address: str) -> bool:
    parsed = ipaddress.ip_address(address.partition("%")[0])
    return not parsed.is_loopback and not (parsed.version == 6 and parsed.is_link_local)


@functools.cache
def _route_to(name: str) -> tuple[str, str]:
    """The address of `name`, and the local one on the route to it; empty if unknown."""
    if name:
        with contextlib.suppress(OSError, UnicodeError):
            family, kind, _, _, target = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # Looks the route up, and sends nothing.
                return str(target[0]), probe.getsockname()[0]
    return "", ""
