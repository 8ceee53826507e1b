"""Whether the nodes reach each other where a backend will listen and, if not, whether they do elsewhere."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rankup.cause_id import CauseId
from rankup.host import choice
from rankup.host.choice import Choice
from rankup.host.interfaces import Interface
from rankup.host.settings import ENVIRONMENT
from rankup.phrases import listing
from rankup.preflight import mesh
from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.preflight.mesh import Pair
from rankup.preflight.messages import Backend, Dial, DialResult
from rankup.preflight.rpc import NotCheckedError, PreflightRpc
from rankup.report import Check, Evidence, Finding, Route

TITLES: dict[Backend, str] = {"nccl": "NCCL", "gloo": "Gloo", "rankup": "rankup", "other": "the backend"}
# The backends whose interface a variable sets.
STEERABLE = ("nccl", "gloo")

_WHAT_IT_DOES = {
    DialResult.TIMEOUT: "times out",
    DialResult.REFUSED: "is refused",
    DialResult.NO_ROUTE: "has no route",
    DialResult.STRANGER: "reaches a stranger",
    DialResult.STALL: "stalls on large packets",
}
_MOST_DETOURS = 3
_MOST_EVIDENCE = 6


@dataclass(frozen=True)
class Network:
    """`detour` has, for each node, an interface on which all calls pass. It is sought only after `findings`.

    `severed` means that two hosts cannot connect from either side; `sampled`, that not all pairs were tried.
    """

    checks: tuple[Check, ...] = ()
    findings: tuple[Finding, ...] = ()
    routes: tuple[Route, ...] = ()
    detour: tuple[str, ...] = ()
    severed: bool = False
    sampled: bool = False
    calls: Mapping[Pair, Dial] = field(default_factory=dict)


def interface_setting(backend: Backend, name: str) -> dict[str, str | None]:
    """An empty `name` leaves the choice to the library."""
    exact = f"={name}" if backend == "nccl" else name  # NCCL would take the name as a prefix
    return {_variable(backend): exact if name else None}


def choose(backend: Backend, member: SurveyedNode, override: str | None = None) -> Choice | None:
    """Where `backend` will listen on `member`, or would if it were pinned to the interface `override`."""
    survey = member.survey
    settings = member.settings
    if override is not None:
        settings |= {name: value or "" for name, value in interface_setting(backend, override).items()}
    if "addresses" in survey.unread:
        return None
    if backend == "nccl":
        return choice.nccl(survey.addresses, settings, member.nccl_release)
    if backend == "gloo":
        return choice.gloo(survey.addresses, settings, survey.hostname, survey.resolved)
    uplink = _uplink(member)
    return Choice(uplink, "the route to the other nodes") if uplink else None


def uplinks(inventory: Inventory) -> tuple[str, ...]:
    """For each node, the interface on which it met the others. Empty unless all are known."""
    found = tuple(uplink.name for uplink in map(_uplink, inventory.members) if uplink)
    return found if len(found) == len(inventory.members) else ()


def inspect(
    rpc: PreflightRpc, inventory: Inventory, backend: Backend, *, exhaustive: bool = False
) -> Network:
    if backend not in STEERABLE and not inventory.spans_hosts:
        return Network()
    rpc.show(f"testing the network for {TITLES[backend]}")
    try:
        chosen = _test(
            rpc, inventory, backend, [choose(backend, member) for member in inventory.members], exhaustive
        )
        if not chosen.findings or backend not in STEERABLE:
            return chosen
        return _with_detour(rpc, inventory, backend, chosen, exhaustive)
    except NotCheckedError as why:
        return Network((Check(f"network for {TITLES[backend]}", "not checked", str(why)),))


def _with_detour(
    rpc: PreflightRpc, inventory: Inventory, backend: Backend, chosen: Network, exhaustive: bool
) -> Network:
    tried = [_addresses([choose(backend, member) for member in inventory.members])]
    first_failure = None
    for detour in _detours(inventory, backend):
        choices = [
            choose(backend, member, name) for member, name in zip(inventory.members, detour, strict=True)
        ]
        if _addresses(choices) in tried or len(tried) > _MOST_DETOURS:
            continue
        tried.append(_addresses(choices))
        try:
            other = _test(rpc, inventory, backend, choices, exhaustive)
        except NotCheckedError:
            continue
        if not other.findings:
            findings = tuple(_blame_interface(inventory, backend, each, detour) for each in chosen.findings)
            return replace(chosen, findings=findings, detour=detour)
        first_failure = first_failure or other
    if first_failure and not chosen.calls and first_failure.calls:
        # The choice was wrong, but the right one is blocked as well, which is the harder problem.
        return replace(first_failure, findings=first_failure.findings + chosen.findings)
    return chosen


def _blame_interface(
    inventory: Inventory, backend: Backend, finding: Finding, detour: tuple[str, ...]
) -> Finding:
    if finding.cause != CauseId.PEER_UNREACHABLE:
        return finding
    members = [member for member in inventory.members if member.name in finding.hosts]
    good = detour[members[0].index]
    summary = (
        f"{finding.summary} The nodes do reach each other on {good}, which {TITLES[backend]} passes over."
    )
    return inventory.finding(
        CauseId.WRONG_INTERFACE,
        "certain",
        summary,
        members,
        finding.evidence,
        backend=backend,
        good_interface=good,
    )


def _detours(inventory: Inventory, backend: Backend) -> Iterator[tuple[str, ...]]:
    """One interface for each node: InfiniBand, as NCCL prefers; the way to the master; any shared subnet."""
    if not inventory.spans_hosts:
        # Unsetting is the advice that still holds on more hosts, but cannot undo a file's setting.
        settings = [member.survey.config.known.get(_variable(backend)) for member in inventory.members]
        yield tuple("lo" if each and each.source != ENVIRONMENT else "" for each in settings)
        return
    usable = [
        {each.network: each.name for each in member.survey.addresses if each.running and _is_routable(each)}
        for member in inventory.members
    ]
    shared = [tuple(each[net] for each in usable) for net in usable[0] if all(net in each for each in usable)]
    yield from (detour for detour in shared if detour[0].startswith("ib"))
    yield from filter(None, [uplinks(inventory)])
    yield from shared


def _test(
    rpc: PreflightRpc,
    inventory: Inventory,
    backend: Backend,
    choices: Sequence[Choice | None],
    exhaustive: bool,
) -> Network:
    title = TITLES[backend]
    name = f"network for {title}"
    if unknown := [member for member, each in zip(inventory.members, choices, strict=True) if each is None]:
        raise NotCheckedError(f"cannot tell which interface {title} will pick on {names(unknown)}")
    known = [each for each in choices if each]
    if findings := tuple(_unusable_choices(inventory, backend, known)):
        return Network(tuple(Check(name, "failed", each.summary, each.hosts) for each in findings), findings)
    picked = [each.interface for each in known if each.interface]
    on = listing(dict.fromkeys(interface.name for interface in picked))
    if not inventory.spans_hosts:
        return Network((Check(name, "ok", f"one host, on {on}"),))
    if any(interface.ip.version == 6 and interface.ip.is_link_local for interface in picked):
        raise NotCheckedError(f"{title} picks a link-local address on {on}")

    # Nodes that share a host's network would only repeat each other's calls.
    one_per_host = {member.survey.network_id: member.index for member in reversed(inventory.members)}
    addresses = {node: picked[node].address for node in sorted(one_per_host.values())}
    calls = mesh.dial(rpc, inventory, addresses, exhaustive)
    findings = tuple(_broken_calls(inventory, backend, picked, calls))
    failed = {pair for pair, call in calls.items() if call.blocked}
    passed = sum(call.passed for call in calls.values())
    return Network(
        checks=(
            Check(name, "failed" if findings else "ok", f"{passed} of {len(calls)} connections pass on {on}"),
        ),
        findings=findings,
        routes=tuple(_route(inventory, pair, call) for pair, call in calls.items()),
        severed=any(pair[::-1] in failed for pair in failed),
        sampled=len(calls) < len(addresses) * (len(addresses) - 1),
        calls=calls,
    )


def _unusable_choices(inventory: Inventory, backend: Backend, choices: Sequence[Choice]) -> Iterator[Finding]:
    """What can be told without a packet. Such addresses are never called: they lead to the wrong machine."""
    holders: dict[str, set[str]] = {}
    for member in inventory.members:
        for held in member.survey.addresses:
            holders.setdefault(held.address, set()).add(member.survey.network_id)
    problems: dict[tuple[CauseId, str], list[SurveyedNode]] = {}
    for member, each in zip(inventory.members, choices, strict=True):
        interface, cause = each.interface, CauseId.WRONG_INTERFACE
        if interface is None:
            problem = "finds no interface to listen on"
        elif inventory.spans_hosts and interface.ip.is_loopback:
            problem = "would listen on loopback, which no other host can reach"
            cause = CauseId.HOSTNAME_UNRESOLVED if each.because.startswith("the hostname") else cause
        elif len(holders.get(interface.address, ())) > 1:
            problem = f"would listen on {interface}, an address that other hosts have too"
        else:
            continue
        problems.setdefault((cause, problem), []).append(member)
    for (cause, problem), members in problems.items():
        first, uplink = choices[members[0].index], _uplink(members[0])
        yield inventory.finding(
            cause,
            "certain",
            f"On {names(members)}, {TITLES[backend]} {problem}: it goes by {first.because}.",
            members,
            [_interfaces_of(member) for member in members[:_MOST_EVIDENCE]],
            backend=backend,
            interface=first.interface.name if first.interface else "",
            good_interface=uplink.name if uplink else "",
        )


def _broken_calls(
    inventory: Inventory, backend: Backend, picked: Sequence[Interface], calls: Mapping[Pair, Dial]
) -> Iterator[Finding]:
    blocked = {pair: call for pair, call in calls.items() if call.blocked}
    stalled = {pair: call for pair, call in calls.items() if call.stalled}
    for cause, broken in ((CauseId.PEER_UNREACHABLE, blocked), (CauseId.MTU_BLACKHOLE, stalled)):
        if not broken:
            continue
        where = mesh.isolate({pair: broken.get(pair, Dial(DialResult.OK)) for pair in calls})
        nodes = sorted(
            {*where.no_inbound, *where.no_outbound} or {node for link in where.links for node in link}
        )
        carries = min(call.carries for call in broken.values())
        if cause == CauseId.MTU_BLACKHOLE:
            summary = _describe_stalls(inventory, where, picked[nodes[0]], carries)
        else:
            ((result, _),) = Counter(call.result for call in broken.values()).most_common(1)
            summary = (
                f"{_describe_blocks(inventory, where)}: a connection to a random port "
                f"{_WHAT_IT_DOES[result]}. Ranks listen on such ports, so an open master port is not enough."
            )
        evidence = [
            Evidence(
                inventory.members[source].name,
                0,
                f"TCP to {inventory.members[target].name} on {picked[target]} {_WHAT_IT_DOES[call.result]}",
            )
            for (source, target), call in list(broken.items())[:_MOST_EVIDENCE]
        ]
        yield inventory.finding(
            cause,
            "likely" if cause == CauseId.MTU_BLACKHOLE and not carries else "certain",
            summary,
            [inventory.members[node] for node in nodes],
            evidence,
            backend=backend,
            address=picked[nodes[0]].address,
            interface=picked[nodes[0]].name,
            size=carries or None,
        )


def _describe_blocks(inventory: Inventory, where: mesh.Isolation) -> str:
    def named(nodes: Sequence[int]) -> str:
        return names(inventory.members[node] for node in nodes)

    clauses = [f"other hosts cannot connect to {named(where.no_inbound)}"] if where.no_inbound else []
    clauses += [f"{named(where.no_outbound)} cannot connect to other hosts"] if where.no_outbound else []
    links = [f"from {named([source])} to {named([target])}" for source, target in where.links]
    clauses += [f"there is no way {listing(links)}"] if links else []
    return f"On the job's network, {', and '.join(clauses)}"


def _describe_stalls(inventory: Inventory, where: mesh.Isolation, interface: Interface, carries: int) -> str:
    hosts = [inventory.members[node] for node in sorted({*where.no_inbound, *where.no_outbound})]
    links = dict.fromkeys(names(inventory.members[node] for node in sorted(link)) for link in where.links)
    places = [f"to and from {names(hosts)}"] if hosts else []
    places += [f"between {link}" for link in links]
    summary = f"Connections {listing(places)} open, but stall on their first large packet"
    if not carries:
        return f"{summary}."
    return f"{summary}: {interface.name} has an MTU of {interface.mtu}, while {carries} bytes pass."


def _route(inventory: Inventory, pair: Pair, call: Dial) -> Route:
    source, target = (inventory.members[node].name for node in pair)
    if call.passed:
        return Route(source, target, "ok")
    return Route(source, target, "failed", _WHAT_IT_DOES[call.result])


def _interfaces_of(member: SurveyedNode) -> Evidence:
    addresses = listing((str(each) for each in member.survey.addresses if each.ip.version == 4), most=8)
    return Evidence(member.name, 0, f"interfaces: {addresses}")


def _addresses(choices: Sequence[Choice | None]) -> list[Interface | None]:
    return [each.interface if each else None for each in choices]


def _variable(backend: Backend) -> str:
    return "NCCL_SOCKET_IFNAME" if backend == "nccl" else "GLOO_SOCKET_IFNAME"


def _uplink(member: SurveyedNode) -> Interface | None:
    return next((each for each in member.survey.addresses if each.address == member.uplink), None)


def _is_routable(interface: Interface) -> bool:
    return not (interface.ip.is_loopback or interface.ip.is_link_local)
