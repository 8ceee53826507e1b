"""What a repair has done to the links between ranks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from rankup.phrases import count, listing
from rankup.preflight.inventory import Inventory
from rankup.report import Link


def uses_rdma(links: Sequence[Link]) -> bool:
    """A plugin's InfiniBand has a name such as IBext."""
    return any(link.transport.startswith("NET/IB") for link in links)


def uses_tcp_beside_rdma(inventory: Inventory, links: Sequence[Link]) -> bool:
    has_rdma = all(any(port.active for port in each.survey.rdma_ports) for each in inventory.members)
    return has_rdma and inventory.spans_hosts and any(link.transport == "NET/Socket" for link in links)


def compare(before: Sequence[Link], after: Sequence[Link]) -> str:
    """A trial that failed shows only the links that it had begun to connect."""
    earlier = {(link.source, link.target): link.transport for link in before}
    changed = Counter(
        (old, link.transport)
        for link in after
        if (old := earlier.get((link.source, link.target), link.transport)) != link.transport
    )
    if changed:
        return ", ".join(f"{old} becomes {new} on {count(n, 'link')}" for (old, new), n in changed.items())
    now = sorted({link.transport for link in after})
    lost = sorted(set(earlier.values()).difference(now))
    if not now:
        return ""
    return f"{listing(now)} in place of {listing(lost)}" if lost else f"over {listing(now)}"
