"""Tells a wrong network interface from a firewall: both end in a connection that never opens."""

from __future__ import annotations

import dataclasses
import ipaddress
import re

from rankup.cause_id import CauseId
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.diagnose.minority import minority
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.nccl import ChosenInterface
from rankup.ingest.quotes import Quote
from rankup.job.snapshots import NcclStage
from rankup.report import Confidence

_HOST_ONLY = re.compile(
    r"lo$|docker|virbr|br-[\da-f]{6}|veth|vmnet|vboxnet|lx[cd]br|cni\d|cali[\da-f]{6}|nodelocaldns|kube-|usb\d|idrac"
)
_HOST_ONLY_ADDRESS = re.compile(r"fe80:|169\.254\.|127\.|::1$|172\.17\.0\.1$|192\.168\.122\.1$")
_DIALLED_ITSELF = re.compile(r"local=\[([^]]+)\]:\d+, remote=\[\1\].*refused")


def leads_nowhere(interface: ChosenInterface) -> bool:
    """Whether its name or address shows that other hosts cannot reach it."""
    return bool(_HOST_ONLY.match(interface.name) or _HOST_ONLY_ADDRESS.match(interface.address))


def wrong_interface(root: Conclusion, log: JobLog) -> Conclusion | None:
    """A conclusion in place of `root`, if the interfaces or addresses that the log shows explain it."""
    connecting = root.cause == CauseId.PEER_UNREACHABLE
    target = root.facts.address if connecting else ""

    def wrong(
        summary: str, shown: list[Quote], hosts: set[str], name: str = "", confidence: Confidence = "likely"
    ) -> Conclusion:
        # A failed connection is decisive only if it names the address.
        quotes = [*root.quotes[:1], *shown[:3]] if target else [*shown[:3], *root.quotes[:1]]
        usable = (
            other
            for address, other in log.nccl.addresses.items()
            if other != name and not (_HOST_ONLY.match(other) or _HOST_ONLY_ADDRESS.match(address))
        )
        facts = dataclasses.replace(
            root.facts, interface=name, good_interface=next(usable, "") if name else ""
        )
        quotes = list({id(quote): quote for quote in quotes}.values())
        return Conclusion(
            CauseId.WRONG_INTERFACE, confidence, summary, quotes, log.ranks_on(hosts), hosts, facts
        )

    chosen = log.nccl.interfaces
    bad = {host for host, each in chosen.items() if leads_nowhere(each)}
    # Once the ranks have agreed on rings, the interfaces that they first chose are known to work.
    have_met = any(process.stage >= NcclStage.CONNECTING for process in log.nccl.processes.values())
    # Any interface serves a job on one host, but a bridge is seldom chosen on purpose, as loopback is.
    between_hosts = connecting or len(chosen) > 1
    if bad and not have_met and (between_hosts or _HOST_ONLY.match(chosen[min(bad)].name.removeprefix("lo"))):
        one = chosen[min(bad)]
        summary = f"NCCL chose {one.name} ({one.address}), which other hosts cannot reach."
        return wrong(summary, [one.quote], bad, one.name, "likely" if between_hosts else "possible")
    for (host, name), (interface, link) in log.nccl.carriers.items():
        if leads_nowhere(interface) and (connecting or name != "lo"):
            summary = f"NCCL put a link on {name} ({interface.address}), which other hosts cannot reach."
            return wrong(summary, [link, interface.quote], {host}, name)
    if not between_hosts:
        return None
    scope = target.partition("%")[2]  # an interface's name, or only its index
    name = scope if scope and not scope.isdigit() else _bridge_to(target, log)
    if _HOST_ONLY_ADDRESS.match(target) or _HOST_ONLY.match(name):
        return wrong(f"A peer gave its address as {target}, which other hosts cannot reach.", [], set(), name)
    if connecting and any(_DIALLED_ITSELF.search(quote.line.body) for quote in root.quotes):
        summary = (
            f"A peer gave its address as {target}, which is this host's own. If the peer is on another host, "
            "the two chose a bridge that has the same address on both."
        )
        return wrong(summary, [], set(), confidence="possible")
    if have_met:
        first = {each.name for each in chosen.values()}
        extra = next((each for each, _ in log.nccl.carriers.values() if each.name not in first), None)
        if not connecting or not extra:
            return None
        summary = (
            f"The ranks met over {min(first)}, but could not connect over {extra.name}, which NCCL also uses."
        )
        return wrong(summary, [extra.quote], set(), extra.name)
    networks = {
        _network(address): address for address in [target, *(each.address for each in chosen.values())]
    }
    networks.pop("", None)
    if len(networks) < 2 or (len(chosen) < 2 and "public" in networks):
        return None
    hosts = minority({host: _network(each.address) for host, each in chosen.items()})
    summary = f"The hosts chose interfaces on different networks ({', '.join(list(networks.values())[:4])})."
    shown = [chosen[host].quote for host in dict.fromkeys([*sorted(hosts), *chosen])]
    return wrong(summary, shown, hosts, confidence="likely" if len(chosen) > 1 else "possible")


def _bridge_to(target: str, log: JobLog) -> str:
    """The interface of ours that is on the same small network as `target`, if any."""
    prefix = target.rpartition(".")[0] + "."
    return next((name for address, name in log.nccl.addresses.items() if address.startswith(prefix)), "")


def _network(address: str) -> str:
    """A guess at what an address can reach. Logs give no masks, and the range 10.* is usually routed."""
    try:
        parsed = ipaddress.ip_address(address.partition("%")[0])
    except ValueError:
        return ""
    octets = address.split(".")
    if parsed.version == 6:
        return "IPv6"
    if address.startswith("192.168."):
        return ".".join(octets[:3])
    if parsed in ipaddress.ip_network("172.16.0.0/12"):
        return ".".join(octets[:2])
    return "10" if octets[0] == "10" else "public"
