"""InfiniBand and RoCE ports and their GIDs, from sysfs."""

from __future__ import annotations

import contextlib
import ipaddress
from dataclasses import dataclass
from pathlib import Path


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

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def routable_gids(self) -> list[int]:
        """The RoCE v2 entries that can be routed. From 2.21.5, NCCL by itself picks one for IPv4."""
        routable = [gid for gid in self.gids if gid.roce_v2 and not gid.link_local]
        return [gid.index for gid in sorted(routable, key=lambda gid: not gid.ipv4)]


def read(root: Path = Path("/")) -> tuple[Port, ...]:
    ports = []
    for directory in sorted(root.glob("sys/class/infiniband/*/ports/[0-9]*")):
        link = _text(directory / "link_layer")
        gids = _gids(directory) if link == "Ethernet" else ()
        ports.append(
            Port(
                directory.parents[1].name,
                int(directory.name),
                "ACTIVE" in _text(directory / "state"),
                link,
                gids,
            )
        )
    return tuple(ports)


def _gids(port: Path) -> tuple[Gid, ...]:
    gids = []
    for entry in port.glob("gids/[0-9]*"):
        with contextlib.suppress(ValueError):
            address = ipaddress.IPv6Address(_text(entry))
            # Unused entries are all zeros, or fe80:: on older drivers.
            if int(address) & (2**64 - 1):
                version = _text(port / "gid_attrs/types" / entry.name)
                ipv4 = address.ipv4_mapped is not None
                gids.append(Gid(int(entry.name), "v2" in version, ipv4, not ipv4 and address.is_link_local))
    return tuple(sorted(gids, key=lambda gid: gid.index))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
