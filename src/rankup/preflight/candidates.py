"""The repairs that could help this job, cheapest first, less those that the user has forbidden."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rankup.cause_id import CauseId
from rankup.host.gpus import DISTANCES
from rankup.host.settings import ENVIRONMENT
from rankup.preflight import cache, changes, cross_checks, host_checks, network, rdma_repairs
from rankup.preflight.changes import Changes, LimitName
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.messages import Backend
from rankup.preflight.repair import Repair, everywhere, setting

_P2P_CAUSES = (CauseId.P2P_HANG, CauseId.P2P_LIMIT, CauseId.P2P_UNSUPPORTED, CauseId.DATA_CORRUPTION)
_P2P_REACH = {
    "NVL": "joined by NVLink",
    "PIX": "on one PCIe switch",
    "PXB": "below one tree of PCIe switches",
    "PHB": "below one CPU",
}


def for_backend(inventory: Inventory, backend: Backend, pinned: bool, suspects: str = "") -> list[Repair]:
    """`pinned` says that the network test has settled the interface. `suspects` is what the failure said."""
    repairs = raise_limits(inventory, backend)
    if backend in network.STEERABLE and not pinned and (uplinks := network.uplinks(inventory)):
        # The network test covers the first interface alone, and both libraries may use several.
        repairs.append(pin_interface(inventory, backend, uplinks))
    if backend == "nccl":
        ruled_out = {name for names in no_fallback(inventory).values() for name in names}
        for repair in _for_nccl(inventory, suspects):
            forms = [repair] if repair.variables.isdisjoint(ruled_out) else repair.milder
            repairs += [each for each in forms if each.variables.isdisjoint(ruled_out)]
    return [repair for repair in repairs if any(repair.changes)]


def no_fallback(inventory: Inventory) -> dict[str, tuple[str, ...]]:
    """The user's settings that make NCCL fail rather than fall back, each with the variables it rules out.

    Any of them also rules out our backend.
    """
    found: dict[str, tuple[str, ...]] = {}
    for settings in (member.settings for member in inventory.members):
        net = settings.get("NCCL_NET", "")
        if inventory.spans_hosts and net.lower() not in ("", "socket"):
            plugin = () if net.lower() == "ib" else ("NCCL_NET_PLUGIN",)
            found[f"NCCL_NET={net}"] = ("NCCL_IB_DISABLE", *plugin)
        if settings.get("NCCL_NVLS_ENABLE") == "1":
            found["NCCL_NVLS_ENABLE=1"] = ("NCCL_NVLS_ENABLE",)
        if settings.get("NCCL_MNNVL_ENABLE") == "1":
            # Multi-node NVLink is a kind of P2P, and needs cuMem.
            names = ("NCCL_MNNVL_ENABLE", "NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL")
            found["NCCL_MNNVL_ENABLE=1"] = names
    return found


def pin_interface(inventory: Inventory, backend: Backend, detour: tuple[str, ...]) -> Repair:
    title = network.TITLES[backend]
    pin = f"Pin {title} to the interface on which the nodes reach each other."
    return Repair(
        pin if any(detour) else f"Let {title} pick its own interface.",
        (CauseId.WRONG_INTERFACE, CauseId.HOSTNAME_UNRESOLVED, CauseId.MTU_BLACKHOLE),
        tuple(
            setting(member, network.interface_setting(backend, detour[member.index]))
            for member in inventory.members
        ),
    )


def raise_limits(inventory: Inventory, backend: Backend) -> list[Repair]:
    """Raise the soft limits that are low, where the hard ones allow it."""

    def raising(name: LimitName, short: Callable[[SurveyedNode, Inventory], bool]) -> tuple[Changes, ...]:
        limits = [getattr(member.survey, name) for member in inventory.members]
        return tuple(
            Changes(limits=(name,) if short(member, inventory) and limit.soft < limit.hard else ())
            for member, limit in zip(inventory.members, limits, strict=True)
        )

    files = raising("nofile", host_checks.short_of_descriptors)
    repairs = [Repair("Raise the limit on open files.", (CauseId.FD_LIMIT,), files)]
    if backend == "nccl":
        memory = raising("memlock", host_checks.short_of_memlock)
        repairs.append(Repair("Raise the limit on locked memory.", (CauseId.MEMLOCK_LIMIT,), memory))
    return [repair for repair in repairs if any(repair.changes)]


def bundled_nccl(inventory: Inventory) -> Repair:
    def has_another(member: SurveyedNode) -> bool:
        loaded, own = member.runtime.nccl, member.bundled_nccl
        return bool(own.path) and not (loaded and loaded.version == own.version and loaded.cuda == own.cuda)

    return Repair(
        "Load the libnccl that came with torch.",
        (CauseId.LIBRARY_MISMATCH, CauseId.DRIVER_MISMATCH, CauseId.NCCL_BUG, CauseId.PROCESS_CRASHED),
        tuple(Changes(bundled_nccl=has_another(member)) for member in inventory.members),
        "the libnccl that you chose is not used",
    )


def _for_nccl(inventory: Inventory, suspects: str) -> Iterator[Repair]:
    release = inventory.members[0].nccl_release or (99,)
    distances = set().union(*(inventory.gpu_distances(member) for member in inventory.members))
    shares_a_host = any(
        sum(len(each.ranks) for each in inventory.beside(member)) > 1 for member in inventory.members
    )

    yield from rdma_repairs.free(inventory)
    if release >= (2, 23):
        yield Repair(
            "Use /dev/shm in place of cuMem host memory.",
            (CauseId.SHM_EXHAUSTED,),
            everywhere(inventory, NCCL_CUMEM_HOST_ENABLE="0"),
            variant="cumem-host",
        )
    yield Repair(
        "Leave NCCL's tuning at its defaults.",
        (CauseId.SETTINGS_MISMATCH,),
        tuple(map(_untuned, inventory.members)),
        "the tuning is lost",
    )
    yield bundled_nccl(inventory)
    if release >= (2, 19) and not inventory.nvlink_spans_hosts:
        yield _without_cumem(inventory, "features that need cuMem, such as buffer registration, are off")
    if confused := set(cross_checks.mistaken_for_one_host(inventory)):
        yield Repair(
            "Give each container a host identity of its own.",
            (CauseId.GPU_VISIBILITY,),
            tuple(
                setting(member, {"NCCL_HOSTID": _host_id(member)} if member in confused else {})
                for member in inventory.members
            ),
            "traffic between the containers uses the network",
            variant="hidden-peer",
        )
    if "NVL" in distances or not distances:
        yield Repair(
            "Turn NVLink SHARP off.",
            (CauseId.FABRIC_MANAGER,),
            everywhere(inventory, NCCL_NVLS_ENABLE="0"),
            "large all-reduces are somewhat slower",
        )
    if inventory.nvlink_spans_hosts:
        lost = "no traffic between hosts uses NVLink"
        yield Repair(
            "Turn multi-node NVLink off.",
            (CauseId.FABRIC_MANAGER,),
            everywhere(inventory, NCCL_MNNVL_ENABLE="0"),
            lost,
            variant="imex",
        )
        # NCCL leaves multi-node NVLink off without cuMem.
        yield _without_cumem(inventory, f"{lost}, and buffer registration is off")
    if shares_a_host:
        yield _without_p2p(inventory, distances)
        yield Repair(
            "Keep NCCL out of shared memory.",
            (CauseId.SHM_EXHAUSTED,),
            everywhere(inventory, NCCL_SHM_DISABLE="1"),
            "GPUs without P2P talk through the network stack",
            per_host=True,
        )
    yield from rdma_repairs.costly(inventory, suspects)
    yield Repair(
        "Use NCCL's own transports in place of the network plugin.",
        (CauseId.NET_PLUGIN,),
        everywhere(inventory, NCCL_NET_PLUGIN="none"),
        "the vendor's fast network, such as EFA, is not used",
    )


def _without_cumem(inventory: Inventory, cost: str) -> Repair:
    summary = "Share GPU memory through CUDA IPC in place of cuMem."
    off = everywhere(inventory, NCCL_CUMEM_ENABLE="0")
    return Repair(summary, (CauseId.P2P_UNSUPPORTED,), off, cost, variant="cumem")


def _without_p2p(inventory: Inventory, distances: set[str]) -> Repair:
    # Both ends of a link must agree on its transport.
    per_host = not inventory.nvlink_spans_hosts
    # A level is worth a trial only if it keeps some of this job's pairs on P2P, and not all.
    levels = [level for level in DISTANCES if level in distances][:-1]
    return Repair(
        "Turn peer-to-peer transfers between GPUs off.",
        _P2P_CAUSES,
        everywhere(inventory, NCCL_P2P_DISABLE="1"),
        "traffic between a host's GPUs goes through its memory"
        if per_host
        else "no traffic uses NVLink, within a host or between hosts",
        milder=tuple(
            Repair(
                f"Keep peer-to-peer transfers only between GPUs {_P2P_REACH[level]}.",
                _P2P_CAUSES,
                everywhere(inventory, NCCL_P2P_LEVEL=level),
                "the other pairs go through host memory",
                per_host=per_host,
            )
            for level in reversed(levels)
        ),
        per_host=per_host,
    )


def _untuned(member: SurveyedNode) -> Changes:
    """A setting in a file cannot be unset."""
    known = member.survey.config.known
    tuned = [name for name in changes.TUNING if name in known and known[name].source == ENVIRONMENT]
    return Changes(dict.fromkeys(tuned))


def _host_id(member: SurveyedNode) -> str:
    """The same for nodes that see the same GPUs, and never the same on two machines."""
    gpus = sorted(gpu.uuid for gpu in member.survey.devices)
    return f"rankup-{cache.digest([member.survey.hostname, gpus])[:16]}"
