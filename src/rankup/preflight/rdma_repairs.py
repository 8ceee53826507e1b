"""The repairs for RDMA, from another GID to giving it up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.host.rdma import Port
from rankup.preflight.changes import Changes
from rankup.preflight.host_checks import rdma_in_use
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.preflight.repair import Repair, Repairs, everywhere, setting

_CAUSES = (CauseId.IB_CONFIG, CauseId.IB_LINK_ERROR)
_CARD_CAUSES = (CauseId.IB_LINK_ERROR, CauseId.IB_CONFIG)
_PICKS_ITS_GID = (2, 21, 5)
# NCCL reads no more of NCCL_IB_HCA.
_MOST_PORTS = 32
_MOST_GIDS, _MOST_SINGLE_PORTS = 3, 2


def free(inventory: Inventory) -> Iterator[Repair]:
    """What the tables in sysfs call for."""
    if not inventory.spans_hosts:
        return
    yield Repair(
        "Use each port's first routable RoCE v2 GID.",
        _CAUSES,
        tuple(_first_gid(member) for member in inventory.members),
    )
    yield Repair("Use only the active RDMA ports of one kind.", _CAUSES, _with_ports(inventory, _usable))


def costly(inventory: Inventory, suspects: str) -> Iterator[Repair]:
    """TCP, with all that would keep RDMA as its milder forms. `suspects` is text that may name a card."""
    if not (inventory.spans_hosts and any(map(rdma_in_use, inventory.members))):
        return
    milder: Repairs = (
        *_other_gids(inventory),
        *_without_one_port(inventory, suspects),
        Repair(
            "Turn GPUDirect RDMA off.",
            (CauseId.IB_LINK_ERROR, CauseId.MEMLOCK_LIMIT, CauseId.IB_CONFIG),
            everywhere(inventory, NCCL_NET_GDR_LEVEL="LOC"),
            "RDMA traffic is staged in host memory",
            per_host=True,
        ),
        *_on_one_port(inventory),
    )
    yield Repair(
        "Use TCP in place of RDMA.",
        (*_CAUSES, CauseId.MEMLOCK_LIMIT),
        everywhere(inventory, NCCL_IB_DISABLE="1"),
        "far less bandwidth between hosts",
        milder=tuple(each for each in milder if any(each.changes)),
    )


def _roce_ports(member: SurveyedNode) -> list[Port]:
    return [port for port in rdma_in_use(member) if port.routable_gids]


def _first_gid(member: SurveyedNode) -> Changes:
    ports = _roce_ports(member)
    indexes = {port.routable_gids[0] for port in ports}
    has_ipv4 = all(any(gid.ipv4 and gid.roce_v2 for gid in port.gids) for port in ports)
    can_pick = member.nccl_release >= _PICKS_ITS_GID and has_ipv4
    if not ports or (can_pick and member.settings.get("NCCL_IB_GID_INDEX", "-1") == "-1"):
        return Changes()
    if len(indexes) == 1:
        return setting(member, {"NCCL_IB_GID_INDEX": str(*indexes)})
    return Changes({"NCCL_IB_GID_INDEX": "-1"} if can_pick else {})


def _other_gids(inventory: Inventory) -> Iterator[Repair]:
    """A port has a GID for each of its addresses, and the fabric may route only one."""

    def nth(member: SurveyedNode, place: int) -> Changes:
        indexes = {index for port in _roce_ports(member) for index in port.routable_gids[place : place + 1]}
        return setting(member, {"NCCL_IB_GID_INDEX": str(*indexes)} if len(indexes) == 1 else {})

    for place in range(1, _MOST_GIDS):
        yield Repair(
            f"Use each port's {('first', 'second', 'third')[place]} routable RoCE v2 GID.",
            _CAUSES,
            tuple(nth(member, place) for member in inventory.members),
        )


def _usable(member: SurveyedNode) -> list[Port]:
    """The user's own choice of ports is widened only if none of them will do."""
    active = [port for port in member.survey.rdma_ports if port.active]
    # A RoCE port without an address is usually an ordinary Ethernet card.
    usable = [port for port in active if port.link != "Ethernet" or port.routable_gids]
    usable = [port for port in usable if port in rdma_in_use(member)] or usable
    counts = Counter(port.link for port in usable)
    link = max(counts, key=lambda each: (counts[each], each == "InfiniBand"), default="")
    return [port for port in usable if port.link == link]


def _without_one_port(inventory: Inventory, suspects: str) -> Iterator[Repair]:
    """A port can be active and still lose its traffic. Those that `suspects` names come first."""
    names = dict.fromkeys(str(port) for member in inventory.members for port in _usable(member))
    for name in sorted(names, key=lambda name: name.partition(":")[0] not in suspects):

        def others(member: SurveyedNode, name: str = name) -> list[Port]:
            return [port for port in _usable(member) if str(port) != name]

        yield Repair(
            f"Leave out the RDMA port {name}.",
            _CARD_CAUSES,
            _with_ports(inventory, others),
            "the other ports carry its traffic",
            per_host=True,
        )


def _on_one_port(inventory: Inventory) -> Iterator[Repair]:
    """For several bad ports, or a bad one that the user has chosen alone."""
    if all(len(_usable(member)) == len(_active(member)) <= 2 for member in inventory.members):
        return
    for place in range(_MOST_SINGLE_PORTS):

        def nth(member: SurveyedNode, place: int = place) -> list[Port]:
            return _active(member)[place : place + 1]

        yield Repair(
            f"Use only the {('first', 'second')[place]} active RDMA port.",
            _CARD_CAUSES,
            _with_ports(inventory, nth),
            "one port carries all traffic",
            per_host=True,
        )


def _active(member: SurveyedNode) -> list[Port]:
    """The usable ports, whichever the user has chosen."""
    config = replace(member.survey.config, known={})
    return _usable(replace(member, survey=replace(member.survey, config=config)))


def _with_ports(
    inventory: Inventory, choose: Callable[[SurveyedNode], Sequence[Port]]
) -> tuple[Changes, ...]:
    def change(member: SurveyedNode) -> Changes:
        ports = list(choose(member))[:_MOST_PORTS]
        if not ports or ports == rdma_in_use(member) or member.settings.get("NCCL_IB_DISABLE", "0") != "0":
            return Changes()
        return Changes({"NCCL_IB_HCA": "=" + ",".join(map(str, ports))})

    return tuple(map(change, inventory.members))
