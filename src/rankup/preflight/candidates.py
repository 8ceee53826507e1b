"""The repairs that could help this job, cheapest first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from rankup.host.gpus import DISTANCES
from rankup.host.settings import ENVIRONMENT
from rankup.preflight import cache, changes, cross_checks, host_checks, network
from rankup.preflight.changes import Changes, LimitName
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.messages import Backend

FREE = "none"


@dataclass(frozen=True, eq=False)
class Repair:
    """`causes` are those that it can cure, the likeliest first. `changes` has an entry for each node.

    `milder` are cheaper forms of it, cheapest first. They are tried once this one is known to work.
    """

    summary: str
    causes: tuple[str, ...]
    changes: tuple[Changes, ...]
    cost: str = FREE
    milder: tuple[Repair, ...] = ()
    variant: str = ""


def combine(inventory: Inventory, repairs: Iterable[Repair]) -> list[Changes]:
    combined = [Changes()] * len(inventory.members)
    for repair in repairs:
        combined = [so_far | more for so_far, more in zip(combined, repair.changes, strict=True)]
    return combined


def pin_interface(inventory: Inventory, backend: Backend, detour: tuple[str, ...]) -> Repair:
    title = network.TITLES[backend]
    pin = f"Pin {title} to the interface on which the nodes reach each other."
    return Repair(
        pin if any(detour) else f"Let {title} pick its own interface.",
        ("wrong-interface", "hostname-unresolved", "mtu-blackhole"),
        _on_each(inventory, lambda member: network.interface_setting(backend, detour[member.index])),
    )


def raise_limits(inventory: Inventory, backend: Backend) -> list[Repair]:
    """Raise the soft limits that are low, where the hard ones allow it."""

    def raising(name: LimitName, short: Callable[[SurveyedNode, Inventory], bool]) -> tuple[Changes, ...]:
        limits = [getattr(member.survey, name) for member in inventory.members]
        return tuple(
            Changes(limits=(name,) if short(member, inventory) and limit.soft < limit.hard else ())
            for member, limit in zip(inventory.members, limits, strict=True)
        )

    repairs = [
        Repair(
            "Raise the limit on open files.",
            ("fd-limit",),
            raising("nofile", host_checks.short_of_descriptors),
        )
    ]
    if backend == "nccl":
        repairs.append(
            Repair(
                "Raise the limit on locked memory.",
                ("memlock-limit",),
                raising("memlock", host_checks.short_of_memlock),
            )
        )
    return [repair for repair in repairs if any(repair.changes)]


def for_backend(inventory: Inventory, backend: Backend, pinned: bool) -> list[Repair]:
    """`pinned` says that the network test has already settled the interface."""
    repairs = raise_limits(inventory, backend)
    if backend in network.STEERABLE and not pinned and (uplinks := network.uplinks(inventory)):
        # The network test covers the first interface alone, and both libraries may use several.
        repairs.append(pin_interface(inventory, backend, uplinks))
    if backend == "nccl":
        repairs += _for_nccl(inventory)
    return [repair for repair in repairs if any(repair.changes)]


def _for_nccl(inventory: Inventory) -> Iterator[Repair]:
    def everywhere(**env: str) -> tuple[Changes, ...]:
        return _on_each(inventory, lambda _: env)

    release = inventory.members[0].nccl_release or (99,)
    distances = set().union(*(inventory.gpu_distances(member) for member in inventory.members))
    shares_a_host = any(
        sum(len(each.ranks) for each in inventory.beside(member)) > 1 for member in inventory.members
    )
    uses_rdma = inventory.spans_hosts and any(map(host_checks.rdma_in_use, inventory.members))

    if uses_rdma:
        yield Repair(
            "Use the RoCE v2 GID of each port's IPv4 address.",
            ("ib-config", "ib-link-error"),
            _on_each(inventory, _gid),
        )
    if inventory.spans_hosts:
        yield Repair(
            "Use only the active RDMA ports of one kind.",
            ("ib-config", "ib-link-error"),
            _on_each(inventory, _hca),
        )
    yield Repair(
        "Leave NCCL's tuning at its defaults.",
        ("settings-mismatch", "net-plugin"),
        _on_each(inventory, _untuned),
        "the tuning is lost",
    )
    if release >= (2, 23):
        yield Repair(
            "Use /dev/shm in place of cuMem host memory.",
            ("shm-exhausted",),
            everywhere(NCCL_CUMEM_HOST_ENABLE="0"),
            variant="cumem-host",
        )
    if release >= (2, 19):
        yield Repair(
            "Share GPU memory through CUDA IPC in place of cuMem.",
            ("p2p-unsupported",),
            everywhere(NCCL_CUMEM_ENABLE="0"),
            "features that need cuMem, such as buffer registration, are off",
            variant="cumem",
        )
    if confused := set(cross_checks.mistaken_for_one_host(inventory)):
        yield Repair(
            "Give each container a host identity of its own.",
            ("gpu-visibility",),
            _on_each(
                inventory, lambda member: {"NCCL_HOSTID": _host_id(member)} if member in confused else {}
            ),
            "traffic between the containers uses the network",
            variant="hidden-peer",
        )
    if "NVL" in distances or not distances:
        yield Repair(
            "Turn NVLink SHARP off.",
            ("fabric-manager",),
            everywhere(NCCL_NVLS_ENABLE="0"),
            "large all-reduces are somewhat slower",
        )
    if len(inventory.members) > 1 and any(
        gpu.fabric_ready for member in inventory.members for gpu in member.survey.devices
    ):
        yield Repair(
            "Turn multi-node NVLink off.",
            ("fabric-manager",),
            everywhere(NCCL_MNNVL_ENABLE="0"),
            "traffic between nodes uses the network",
            variant="imex",
        )
    if shares_a_host:
        # A level is worth a trial only if it keeps some of this job's pairs on P2P, and not all.
        levels = [level for level in DISTANCES if level in distances][:-1]
        yield Repair(
            "Turn peer-to-peer transfers between GPUs off.",
            _P2P_CAUSES,
            everywhere(NCCL_P2P_DISABLE="1"),
            "traffic between a host's GPUs goes through its memory",
            milder=tuple(_p2p_level(level, everywhere(NCCL_P2P_LEVEL=level)) for level in reversed(levels)),
        )
        yield Repair(
            "Keep NCCL out of shared memory.",
            ("shm-exhausted",),
            everywhere(NCCL_SHM_DISABLE="1"),
            "GPUs without P2P talk through the network stack",
        )
    if uses_rdma:
        yield Repair(
            "Turn GPUDirect RDMA off.",
            ("ib-link-error", "memlock-limit"),
            everywhere(NCCL_NET_GDR_LEVEL="LOC"),
            "RDMA traffic is staged in host memory",
        )
        yield Repair(
            "Use TCP in place of RDMA.",
            ("ib-config", "ib-link-error", "memlock-limit"),
            everywhere(NCCL_IB_DISABLE="1"),
            "far less bandwidth between hosts",
        )
    yield Repair(
        "Use NCCL's own transports in place of the network plugin.",
        ("net-plugin",),
        everywhere(NCCL_NET_PLUGIN="none"),
        "the vendor's fast network, such as EFA, is not used",
    )


_P2P_CAUSES = ("p2p-hang", "p2p-limit", "p2p-unsupported", "data-corruption")
_P2P_REACH = {
    "NVL": "joined by NVLink",
    "PIX": "on one PCIe switch",
    "PXB": "below one tree of PCIe switches",
    "PHB": "below one CPU",
}


def _p2p_level(level: str, on_nodes: tuple[Changes, ...]) -> Repair:
    summary = f"Keep peer-to-peer transfers only between GPUs {_P2P_REACH[level]}."
    return Repair(summary, _P2P_CAUSES, on_nodes, "the other pairs go through host memory")


def _on_each(
    inventory: Inventory, env: Callable[[SurveyedNode], Mapping[str, str | None]]
) -> tuple[Changes, ...]:
    """Leaves out what a node has set already."""
    return tuple(
        Changes({name: value for name, value in env(member).items() if member.settings.get(name) != value})
        for member in inventory.members
    )


def _gid(member: SurveyedNode) -> dict[str, str]:
    indexes = {port.routable_gid for port in host_checks.rdma_in_use(member) if port.link == "Ethernet"}
    return {"NCCL_IB_GID_INDEX": str(*indexes)} if len(indexes) == 1 and None not in indexes else {}


def _hca(member: SurveyedNode) -> dict[str, str]:
    active = [port for port in member.survey.rdma_ports if port.active]
    # A RoCE port without an address is usually an ordinary Ethernet card.
    usable = [port for port in active if port.link != "Ethernet" or port.routable_gid is not None]
    counts = Counter(port.link for port in usable)
    link = max(counts, key=lambda each: (counts[each], each == "InfiniBand"), default="")
    ports = [port for port in usable if port.link == link][:32]
    if not ports or ports == host_checks.rdma_in_use(member):
        return {}
    return {"NCCL_IB_HCA": "=" + ",".join(map(str, ports))}


def _untuned(member: SurveyedNode) -> dict[str, None]:
    """A setting in a file cannot be unset."""
    known = member.survey.config.known
    return dict.fromkeys(
        name for name in changes.TUNING if name in known and known[name].source == ENVIRONMENT
    )


def _host_id(member: SurveyedNode) -> str:
    """The same for nodes that see the same GPUs, and never the same on two machines."""
    gpus = sorted(gpu.uuid for gpu in member.survey.devices)
    return f"rankup-{cache.digest([member.survey.hostname, gpus])[:16]}"
