"""The addresses of this machine, in the order in which NCCL and Gloo meet them."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

_IFF_RUNNING = 0x40
_LOOKUP_TIMEOUT = 5.0


@dataclass(frozen=True)
class Interface:
    """One address of an interface. `mtu` is 0 if unknown."""

    name: str
    address: str
    prefix: int
    running: bool = True
    mtu: int = 0

    def __post_init__(self) -> None:
        ipaddress.ip_interface((self.address, self.prefix))

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        return ipaddress.ip_address(self.address)

    @property
    def network(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        return ipaddress.ip_network((self.address, self.prefix), strict=False)


class _IfAddrs(ctypes.Structure):
    pass


_IfAddrs._fields_ = (
    ("next", ctypes.POINTER(_IfAddrs)),
    ("name", ctypes.c_char_p),
    ("flags", ctypes.c_uint),
    ("address", ctypes.c_void_p),
    ("netmask", ctypes.c_void_p),
)
# Where the address lies in sockaddr_in and sockaddr_in6, and its length.
_SOCKADDR: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


def read() -> tuple[Interface, ...]:
    """Call getifaddrs directly: the first match wins in both libraries, and psutil regroups the list."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.POINTER(_IfAddrs)()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    found = []
    try:
        link = first
        while link:
            entry = link.contents
            link = entry.next
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
            if family in _SOCKADDR and entry.netmask:
                offset, length = _SOCKADDR[family]
                address = ipaddress.ip_address(ctypes.string_at(entry.address + offset, length))
                prefix = int.from_bytes(ctypes.string_at(entry.netmask + offset, length), "big").bit_count()
                name = entry.name.decode(errors="replace")
                found.append(
                    Interface(name, str(address), prefix, bool(entry.flags & _IFF_RUNNING), _mtu(name))
                )
    finally:
        libc.freeifaddrs(first)
    return tuple(found)


def _mtu(name: str) -> int:
    try:
        return int(Path("/sys/class/net", name.partition(":")[0], "mtu").read_text())
    except (OSError, ValueError):
        return 0


def resolve(name: str, timeout: float = _LOOKUP_TIMEOUT) -> tuple[str, ...] | None:
    """The addresses of `name`, in the resolver's order; None if the name server does not answer in time."""
    addresses: list[str] = []

    def look_up() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            addresses.extend(str(entry[4][0]).partition("%")[0] for entry in found)

    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(timeout)
    return None if thread.is_alive() else tuple(addresses)


def source_toward(address: str) -> str:
    """The local address that the kernel would use to reach `address`, or empty. No packet is sent."""
    with (
        contextlib.suppress(OSError),
        socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe,
    ):
        probe.connect((address, 9))
        return str(probe.getsockname()[0]).partition("%")[0]
    return ""
