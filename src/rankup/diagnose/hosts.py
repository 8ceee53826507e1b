"""The one comparison of a job's hosts, for the preflight's surveys and for what logs show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rankup.cause_id import CauseId
from rankup.diagnose.minority import minority
from rankup.job.hosts import HostFacts
from rankup.phrases import listing

Software = Literal["torch", "nccl", "driver"]

_TITLES: dict[Software, str] = {"torch": "torch", "nccl": "NCCL", "driver": "the driver"}
_MOST_VALUES = 4
# Ranks that differ in one of these lay out their buffers or messages differently.
_MUST_AGREE = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_BUFFSIZE", "NCCL_NSOCKS_PERTHREAD", "NCCL_SOCKET_NTHREADS")
# These describe one machine, or only what is logged, and so may differ.
_OWN_TO_A_NODE = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_CONF_FILE",
    "NCCL_DEBUG",
    "NCCL_GRAPH_DUMP_FILE",
    "NCCL_HOME",
    "NCCL_HOSTID",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_OOB_NET_IFNAME",
    "NCCL_RAS_ADDR",
    "NCCL_SOCKET_IFNAME",
    "NCCL_TOPO",
    "NCCL_VERSION",
    "TORCH_NCCL_",
)
# Of torch's own, these decide how the ranks meet.
_SHARED_BY_ALL = ("TORCH_NCCL_BCAST_UNIQUEID", "TORCH_NCCL_RANKS_PER_ROOT")


@dataclass(frozen=True)
class Difference:
    """One thing on which hosts disagree. `at_fault` is empty where neither side is the larger."""

    cause: str
    summary: str
    at_fault: set[str]
    variable: str = ""
    # Whether NCCL is known to fail over that variable, so that it alone explains a failure.
    breaks_nccl: bool = False


def compare_versions(hosts: Sequence[HostFacts], software: Software) -> Difference | None:
    versions = {host.name: version for host in hosts if (version := getattr(host, software))}
    if len(set(versions.values())) < 2:
        return None
    summary = f"The version of {_TITLES[software]} is {_who_has_what(versions)}"
    return Difference(CauseId.LIBRARY_MISMATCH, summary, minority(versions))


def compare_networks(hosts: Sequence[HostFacts]) -> Difference | None:
    networks = {host.name: host.network for host in hosts if host.network}
    # A plugin's InfiniBand, such as IBext, can talk to NCCL's own.
    families = {name: network[:2] for name, network in networks.items()}
    if len(set(families.values())) < 2:
        return None
    summary = f"NCCL's network is {_who_has_what(networks)}"
    return Difference(CauseId.NET_PLUGIN, summary, minority(families))


def compare_settings(hosts: Sequence[HostFacts]) -> list[Difference]:
    """One for each variable that ought to be equal and is not. Those that break NCCL come first."""
    differences = []
    for name in sorted({name for host in hosts for name in host.settings}):
        if name.startswith(_OWN_TO_A_NODE) and name not in _SHARED_BY_ALL:
            continue
        values = {
            host.name: host.settings.get(name, "unset")
            for host in hosts
            if name in host.settings or host.has_every_setting
        }
        if len(set(values.values())) > 1:
            summary = f"{name} is {_who_has_what(values)}"
            differences.append(
                Difference(
                    CauseId.SETTINGS_MISMATCH,
                    summary,
                    minority(values),
                    name,
                    breaks_nccl=name in _MUST_AGREE,
                )
            )
    return sorted(differences, key=lambda each: not each.breaks_nccl)


def _who_has_what(values: Mapping[str, str]) -> str:
    hosts = defaultdict(list)
    for host, value in values.items():
        hosts[value].append(host)
    most_common = sorted(hosts, key=lambda value: -len(hosts[value]))[:_MOST_VALUES]
    return "; ".join(f"{value} on {listing(hosts[value])}" for value in most_common)
