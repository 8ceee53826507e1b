"""Predicts the interface on which NCCL and Gloo will listen. Neither checks that its peers can reach it."""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rankup.host.interfaces import Interface

_MOST_NAMES = 16
_LOOPBACK = Interface("lo", "127.0.0.1", 8)


@dataclass(frozen=True)
class Choice:
    """`interface` is None where the library finds none and fails. `because` names what decided."""

    interface: Interface | None
    because: str


def nccl(
    interfaces: Sequence[Interface], settings: Mapping[str, str], version: tuple[int, ...] = ()
) -> Choice | None:
    """NCCL's bootstrap interface. An empty `version` stands for the newest. None if it cannot be told."""
    modern = not version or version >= (2, 28, 3)
    if "NCCL_COMM_ID" in settings:
        return _in_subnet_of(settings["NCCL_COMM_ID"], interfaces)
    family = {"AF_INET": 4, "AF_INET6": 6}.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [
        each
        for each in interfaces
        if each.address != "::1" and family in (None, each.ip.version) and (each.running or not modern)
    ]
    wanted = settings.get("NCCL_SOCKET_IFNAME", "")
    if len(wanted) > 1:
        filters, because = [wanted], f"NCCL_SOCKET_IFNAME={wanted}"
    else:
        filters = (
            ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"]
            if modern
            else ["ib", "^docker,lo", "docker", "lo"]
        )
        because = "its default order"
    matches = (each for names in filters for each in usable if nccl_list_admits(names, each.name))
    return Choice(next(matches, None), because)


def nccl_list_admits(names: str, name: str, port: int | None = None) -> bool:
    """Apply a list such as `^=eth0,eth1` or `mlx5_0:1`, the syntax of NCCL_SOCKET_IFNAME and NCCL_IB_HCA."""
    exclude = names.startswith("^")
    names = names.removeprefix("^")
    exact = names.startswith("=")
    entries = [entry.split(":") for entry in names.removeprefix("=").split(",") if entry.partition(":")[0]]
    listed = not entries or any(
        (name == prefix if exact else name.startswith(prefix))
        and (port is None or rest[:1] in ([], [""], [str(port)]))
        for prefix, *rest in entries[:_MOST_NAMES]
    )
    return listed != exclude


def _in_subnet_of(root: str, interfaces: Sequence[Interface]) -> Choice | None:
    try:
        address = ipaddress.ip_address(root.rpartition(":")[0].strip("[]"))
    except ValueError:
        return None
    return Choice(
        next((each for each in interfaces if address in each.network), None), f"NCCL_COMM_ID={root}"
    )


def gloo(
    interfaces: Sequence[Interface],
    settings: Mapping[str, str],
    hostname: str,
    resolved: Sequence[str] | None,
) -> Choice | None:
    """Gloo's first device. `resolved` is what the hostname resolves to. None if it cannot be told."""
    wanted = settings.get("GLOO_SOCKET_IFNAME", "")
    if len(wanted) > 1:
        names = wanted.removesuffix(",").split(",")
        found = [next((each for each in interfaces if each.name == name), None) for name in names]
        return Choice(found[0] if all(found) else None, f"GLOO_SOCKET_IFNAME={wanted}")
    if resolved is None:
        return None
    for address in resolved:
        holder = next((each for each in interfaces if each.address == address), None)
        if holder is None and address.startswith("127."):
            holder = replace(_LOOPBACK, address=address)
        if holder:
            return Choice(holder, f"the hostname {hostname}, which resolves to {address}")
    problem = f"resolves to {resolved[0]}, an address of another machine" if resolved else "does not resolve"
    return Choice(_LOOPBACK, f"the hostname {hostname}, which {problem}")
