"""The checks of what each host's hardware, disks and cgroup say of themselves."""

from __future__ import annotations

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from rankup.cause_id import CauseId
from rankup.host import background
from rankup.host.gpu_health import GpuHealth
from rankup.phrases import byte_size, count, listing
from rankup.preflight import symptoms
from rankup.preflight.host_checks import rdma_admitted, rdma_in_use
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.static_checks import CheckResult, HostCheck, not_checked, ok, warning
from rankup.report import Finding

V = TypeVar("V", bound=Hashable)

# For each rank: what torch takes before it has done anything, and the threads of torch, CUDA and NCCL.
_LEAST_MEMORY, _LEAST_PROCESSES = 512 << 20, 32
_MOST_SENTENCES = 8


def of_gpu_job(inventory: Inventory, thorough: bool) -> dict[str, HostCheck]:
    """Only a `thorough` reading has the GPUs' clocks and links."""
    peers = _Peers(inventory)
    more: dict[str, HostCheck] = {"GPU clocks": _clocks, "GPU links": peers.gpu_links} if thorough else {}
    return {"GPU health": _gpus, **more, "RDMA links": peers.ports}


def must_be_reset(inventory: Inventory) -> list[Finding]:
    """The GPUs on which ranks would run, and on which their driver says that nothing may."""
    faults = {
        member: {
            gpu.uuid: why
            for gpu in member.latest.gpus or member.health.gpus
            if (why := symptoms.needs_reset(gpu))
        }
        for member in inventory.members
    }
    return _fatal(inventory, faults)


def lost(inventory: Inventory) -> list[Finding]:
    faults = {
        member: {
            gpu.uuid: f"NVML cannot open GPU {index}: {gpu.fault}"
            for index, gpu in enumerate(member.survey.devices)
            if gpu.fault
        }
        for member in inventory.members
    }
    return _fatal(inventory, faults)


def _fatal(inventory: Inventory, faults: dict[SurveyedNode, dict[str, str]]) -> list[Finding]:
    """One finding for all hosts, so that recovery replaces them at once."""
    found = {member: own for member, by_uuid in faults.items() if (own := _of_ranks(member, by_uuid))}
    if not found:
        return []
    sentences = [f"On {member.name}, {listing(own.values())}." for member, own in found.items()]
    summary = " ".join(sentences[:_MOST_SENTENCES]) + " A rank would run on it."
    if inventory.under_rankup:
        summary += " A job that uses no GPU can say so with --backend gloo."
    finding = inventory.finding(CauseId.GPU_FAULT, "certain", summary, list(found))
    return [replace(finding, ranks=tuple(rank for own in found.values() for rank in own))]


def _of_ranks(member: SurveyedNode, faults: dict[str, str]) -> dict[int, str]:
    survey = member.survey
    # CUDA puts the fastest GPU first, and NVML goes by the bus.
    is_mixed = len({gpu.name for gpu in survey.devices if gpu.name}) > 1
    if is_mixed and len(member.ranks) < len(survey.devices):
        return {}
    uuids = zip(member.ranks, member.own_gpus, strict=False)
    return {rank: why for rank, uuid in uuids if (why := faults.get(member.whole_gpu(uuid)))}


def _visible(member: SurveyedNode, gpus: Iterable[GpuHealth]) -> list[GpuHealth]:
    return _among(member, gpus, member.survey.visible_gpus)


def _among(member: SurveyedNode, gpus: Iterable[GpuHealth], visible: Iterable[str]) -> list[GpuHealth]:
    """torch, which counts AMD's GPUs, ends each name with the number of its bus."""
    names = set(map(member.whole_gpu, visible))
    buses = {name.rpartition(" ")[2] for name in names}
    return [
        gpu
        for gpu in gpus
        if gpu.uuid in names or (not gpu.uuid and gpu.bus_id and str(int(gpu.bus_id[-7:-5], 16)) in buses)
    ]


def _found(cause: str, phrases: Sequence[str], **facts: Any) -> CheckResult:
    return replace(warning(cause, "; ".join(phrases), **facts), confidence="likely")


def _vendor(member: SurveyedNode) -> str:
    return "nvidia" if member.survey.nvml else "amd"


def _gpus(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if "gpus" in member.health.unread:
        return not_checked(member.health.unread["gpus"])
    if not (gpus := _visible(member, member.latest.gpus or member.health.gpus)):
        return None
    if resets := list(filter(None, map(symptoms.needs_reset, gpus))):
        return _found(CauseId.GPU_FAULT, resets)
    if phrases := [each for gpu in gpus for each in symptoms.of_memory(gpu)]:
        return _found(CauseId.GPU_DEGRADED, phrases, variant="memory", vendor=_vendor(member))
    return ok("no fault is on record")


def _under_load(member: SurveyedNode) -> list[tuple[GpuHealth, GpuHealth]]:
    """Both readings of each GPU on which a rank was at work."""
    if len(member.under_load) < 2:
        return []
    first, second = (
        {gpu.index: gpu for gpu in _among(member, each.gpus, member.own_gpus)} for each in member.under_load
    )
    return [(first[index], gpu) for index, gpu in second.items() if index in first]


def _clocks(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if not (readings := _under_load(member)):
        return not_checked("the GPUs were not read under load") if member.health.gpus else None
    phrases = [
        f"{symptoms.label(gpu)} is held down under load by {gpu.throttled}"
        for first, gpu in readings
        if first.throttled and gpu.throttled
    ]
    if phrases:
        return _found(CauseId.GPU_DEGRADED, phrases, variant="speed", vendor=_vendor(member))
    return ok("neither heat nor a fault holds them down")


class _Peers:
    """The checks that hold a part against the same part of like hosts."""

    def __init__(self, inventory: Inventory) -> None:
        self._members = inventory.members
        self._hosts = [inventory.members[nodes[0]] for nodes in inventory.hosts]

    def gpu_links(self, member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
        if not (gpus := _visible(member, member.health.gpus)):
            return None
        phrases = symptoms.of_gpu_counters(gpus, member.health, member.latest)
        for gpu, (speed, lanes) in _pcie_under_load(member):
            usual = self._usual_pcie.get((member.hardware, gpu.name, gpu.most_pcie))
            if usual and 0 < speed * lanes < usual[0] * usual[1]:
                phrases.append(
                    f"{symptoms.label(gpu)} has PCIe x{lanes} at {speed:g} GT/s under load, "
                    f"and its peers x{usual[1]} at {usual[0]:g} GT/s"
                )
        for gpu in gpus:
            most = self._usual_links.get((member.hardware, gpu.name))
            # A card with no link at all may simply have no bridge.
            if (
                most
                and gpu.links_up is not None
                and gpu.links_up < most
                and (gpu.links_up or member.survey.bus.nvswitches)
            ):
                links = "NVLink" if gpu.uuid else "xGMI link"
                phrases.append(
                    f"{symptoms.label(gpu)} has {count(gpu.links_up, links)} up, and its peers {most}"
                )
        if phrases:
            return _found(CauseId.GPU_DEGRADED, phrases, variant="link", vendor=_vendor(member))
        if not member.under_load:
            return not_checked("PCIe and the error counters were not read under load")
        return ok("as their peers', with no new errors")

    def ports(self, member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
        in_use = rdma_in_use(member)
        if not (in_use and inventory.spans_hosts):
            return None
        phrases = symptoms.of_port_counters(map(str, in_use), member.health, member.latest)
        for port in rdma_admitted(member):
            usual = self._usual_rates.get((member.hardware, str(port)))
            if usual and not port.active:
                phrases.append(f"{port} is down, and on most other hosts it is up")
            elif usual and 0 < port.rate < usual:
                phrases.append(
                    f"{port} runs at {port.rate:g} Gb/s, and on most other hosts at {usual:g} Gb/s"
                )
        if phrases:
            return _found(CauseId.SLOW_LINK, phrases, variant="port")
        if why := member.latest.unread.get("ports"):
            return not_checked(why)
        return ok(listing(f"{rate:g} Gb/s" for rate in sorted({port.rate for port in in_use}) if rate))

    @functools.cached_property
    def _usual_pcie(self) -> dict[Hashable, tuple[float, int]]:
        return _usual(
            ((host.hardware, gpu.name, gpu.most_pcie), link)
            for host in self._members
            for gpu, link in _pcie_under_load(host)
        )

    @functools.cached_property
    def _usual_links(self) -> dict[Hashable, int | None]:
        return _usual(
            ((host.hardware, gpu.name), gpu.links_up) for host in self._hosts for gpu in host.health.gpus
        )

    @functools.cached_property
    def _usual_rates(self) -> dict[Hashable, float]:
        return _usual(
            ((host.hardware, str(port)), port.rate if port.active else 0.0)
            for host in self._hosts
            for port in host.survey.rdma_ports
        )


def _pcie_under_load(member: SurveyedNode) -> list[tuple[GpuHealth, tuple[float, int]]]:
    """The better of two readings, since a link slows down whenever it is idle."""
    return [
        (gpu, max(first.pcie, gpu.pcie, key=lambda link: link[0] * link[1]))
        for first, gpu in _under_load(member)
    ]


def _usual(values: Iterable[tuple[Hashable, V]]) -> dict[Hashable, V]:
    """For each kind, the value of more than half of its parts, if there is one."""
    kinds: dict[Hashable, Counter[V]] = defaultdict(Counter)
    for kind, value in values:
        kinds[kind][value] += 1
    return {
        kind: value
        for kind, seen in kinds.items()
        for value, times in seen.items()
        if 2 * times > seen.total()
    }


def _mounts(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    directories = member.health.directories
    if not directories:
        return not_checked(member.health.unread.get("directories", ""))
    if phrases := symptoms.of_mounts(directories, background.PATIENCE):
        path = next(each.path for each in directories if each.is_silent or each.has_lost_its_server)
        return _found(CauseId.STORAGE_STALLED, phrases, path=path)
    unknown = [
        f"{each.path}: {os.strerror(each.error) if each.error else 'no answer yet'}"
        for each in directories
        if each.written and not each.space
    ]
    return not_checked("; ".join(unknown)) if unknown else ok("all answer")


def _space(member: SurveyedNode, inventory: Inventory) -> CheckResult | None:
    if phrases := symptoms.of_space(member.health.directories):
        return _found(CauseId.DISK_FULL, phrases)
    spaces = symptoms.written(member.health.directories)
    # Rounded, so that hosts that share a disk share a row.
    rooms = [
        f"{path} has {byte_size(space.free >> 30 << 30 or space.free)}" for path, space in spaces.items()
    ]
    return ok(listing(rooms)) if rooms else None


def _cgroup(member: SurveyedNode, inventory: Inventory) -> CheckResult:
    if "limits" in member.health.unread:
        return not_checked(member.health.unread["limits"])
    limits, ranks = member.health.limits, len(member.ranks)
    for cpus, limit in ((limits.cpu_quota, "a quota"), (limits.cpu_set, "the affinity")):
        if cpus is not None and cpus < min(ranks, member.survey.models.cpus):
            return _found(
                CauseId.CPU_LIMITED, [f"{limit} leaves {cpus:.3g} of the CPUs for {count(ranks, 'rank')}"]
            )
    if limits.processes is not None and limits.processes < ranks * _LEAST_PROCESSES:
        detail = (
            f"the cgroup allows only {limits.processes} more processes and threads for {count(ranks, 'rank')}"
        )
        return _found(CauseId.CPU_LIMITED, [detail], variant="processes")
    if limits.memory is not None and limits.memory < ranks * _LEAST_MEMORY:
        detail = f"the cgroup allows only {byte_size(limits.memory)} of memory for {count(ranks, 'rank')}"
        return warning(CauseId.HOST_OOM, detail)
    cpus = min(filter(None, (limits.cpu_quota, limits.cpu_set)), default=0)
    known = [cpus and f"{cpus:.3g} of the CPUs", limits.memory and f"{byte_size(limits.memory)} of memory"]
    return ok(listing(map(str, filter(None, known))) or "no limit on CPU or memory")


EVERY_JOB: dict[str, HostCheck] = {"file systems": _mounts, "free space": _space, "cgroup limits": _cgroup}
