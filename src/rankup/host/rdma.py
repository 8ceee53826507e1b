"""InfiniBand and RoCE ports, with their GIDs and error counters, from sysfs."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from rankup.host.hardware import text

# Not those that congestion or the far end can raise, such as port_xmit_wait and local_ack_timeout_err.
_ERROR_COUNTERS = (
    "link_downed",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "symbol_error",
)
_PORTS = "sys/class/infiniband/*/ports/[0-9]*"


@dataclass(frozen=True)
class Gid:
    index: int
    roce_v2: bool
    ipv4: bool
    link_local: bool = False


@dataclass(frozen=True)
class Port:
    """`link` is InfiniBand or Ethernet. `gids` has the entries in use, for Ethernet alone."""

    device: str
    number: int
    active: bool
    link: str
    gids: tuple[Gid, ...] = ()
    # In Gb/s, or 0 if unknown.
    rate: float = 0.0

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def routable_gids(self) -> list[int]:
        """The RoCE v2 entries that can be routed. From 2.21.5, NCCL by itself picks one for IPv4."""
        routable = [gid for gid in self.gids if gid.roce_v2 and not gid.link_local]
        return [gid.index for gid in sorted(routable, key=lambda gid: not gid.ipv4)]


def read(root: Path = Path("/")) -> tuple[Port, ...]:
    ports = []
    for directory in sorted(root.glob(_PORTS)):
        link = text(directory / "link_layer")
        gids = _gids(directory) if link == "Ethernet" else ()
        rate = re.match(r"\d+(\.\d+)?", text(directory / "rate"))
        ports.append(
            Port(
                directory.parents[1].name,
                int(directory.name),
                "ACTIVE" in text(directory / "state"),
                link,
                gids,
                float(rate[0]) if rate else 0.0,
            )
        )
    return tuple(ports)


def error_counters(root: Path = Path("/")) -> dict[str, dict[str, int]]:
    """For each active port, by the name that a `Port` prints. A card may lack any of them."""
    return {
        f"{port.parents[1].name}:{port.name}": {
            name: int(value)
            for name in _ERROR_COUNTERS
            if (value := text(port / "counters" / name)).isdecimal()
        }
        for port in sorted(root.glob(_PORTS))
        if "ACTIVE" in text(port / "state")
    }


def _gids(port: Path) -> tuple[Gid, ...]:
    gids = []
    for entry in port.glob("gids/[0-9]*"):
        with contextlib.suppress(ValueError):
            address = ipaddress.IPv6Address(text(entry))
            # Unused entries are all zeros, or fe80:: on older drivers.
            if int(address) & (2**64 - 1):
                version = text(port / "gid_attrs/types" / entry.name)
                ipv4 = address.ipv4_mapped is not None
                gids.append(Gid(int(entry.name), "v2" in version, ipv4, not ipv4 and address.is_link_local))
    return tuple(sorted(gids, key=lambda gid: gid.index))
