"""The figure of hosts, ranks and links.

Ranks stand in a row, boxed by host. Links inside a host arch above the row, and links between hosts hang
below it. A large job is cut down to the neighbourhood of the fault, and one box stands for the rest.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from rankup.phrases import clip, count, inert
from rankup.render import wording
from rankup.report import Link, Report

MOST_RANKS = 24

_MOST_HOSTS = 8
_MOST_SUSPECTS = 6
_PITCH = 36
_WIDE_PITCH = 64
_PADDING = 10
_GAP = 22
_LETTER = 7.4
_LONGEST_NAME = 22
_FAMILIES = ("P2P", "SHM", "NET/IB", "NET")


@dataclass(frozen=True)
class Box:
    x: float
    width: float
    name: str
    label: str
    at_fault: bool


@dataclass(frozen=True)
class Dot:
    x: float
    rank: int
    at_fault: bool


@dataclass(frozen=True)
class Arc:
    """`rise` is positive above the row, and negative below it."""

    start: float
    end: float
    rise: float
    link: Link


@dataclass(frozen=True)
class TopologyFigure:
    width: float
    above: float
    below: float
    boxes: list[Box]
    dots: list[Dot]
    arcs: list[Arc]
    rest: Box | None
    transports: dict[str, int]
    broken: list[Link]


def family(transport: str) -> int:
    """The number of the colour that a transport has in every report."""
    name = transport.upper()
    return next((i for i, prefix in enumerate(_FAMILIES) if name.startswith(prefix)), len(_FAMILIES))


def draw(report: Report) -> TopologyFigure | None:
    """Without links the figure would only repeat the roster, where there is one."""
    if not report.links and (not report.ranks or any(rank.phase for rank in report.ranks)):
        return None
    host_of = {end: "" for link in report.links for end in (link.source, link.target)}
    host_of.update((rank.rank, rank.host) for rank in report.ranks)
    shown = _choose(report, host_of)
    boxes, dots = _place(report, host_of, shown)
    right = boxes[-1].x + boxes[-1].width
    rest = None
    if len(shown) < len(host_of):
        label = count(len(host_of) - len(shown), "more rank")
        rest = Box(right + _GAP, len(label) * _LETTER + 2 * _PADDING, label, label, False)
        right = rest.x + rest.width
    arcs = _connect(report, host_of, {dot.rank: dot.x for dot in dots}, rest)
    return TopologyFigure(
        width=right,
        above=max([0.0, *(arc.rise for arc in arcs)]),
        below=max([0.0, *(-arc.rise for arc in arcs)]),
        boxes=boxes,
        dots=dots,
        arcs=arcs,
        rest=rest,
        transports=dict(Counter(link.transport for link in report.links).most_common()),
        broken=[link for link in report.links if link.broken],
    )


def _choose(report: Report, host_of: dict[int, str]) -> set[int]:
    """The ranks to draw: the suspects, their hosts, and the hosts that those link to."""
    ends = [end for link in report.links if link.broken for end in (link.source, link.target)]
    blamed = sorted(wording.ranks_at_fault(report) & host_of.keys())
    suspects = list(dict.fromkeys([*ends, *blamed]))[:_MOST_SUSPECTS]
    members: dict[str, list[int]] = {}
    for rank in sorted(host_of):
        members.setdefault(host_of[rank], []).append(rank)
    near = dict.fromkeys(host_of[rank] for rank in suspects)
    pairs = [(host_of[link.source], host_of[link.target]) for link in report.links]
    linked = [host for pair in pairs if not near.keys().isdisjoint(pair) for host in pair]
    bystanders = [] if suspects and len(members) > _MOST_HOSTS else members
    shown = set(suspects)
    for host in list(dict.fromkeys([*near, *linked, *bystanders]))[:_MOST_HOSTS]:
        if len(shown.union(members[host])) <= MOST_RANKS:
            shown.update(members[host])
        elif host in near or not shown:
            centre = next((rank for rank in suspects if host_of[rank] == host), 0)
            closest = sorted(set(members[host]) - shown, key=lambda rank: abs(rank - centre))
            shown.update(closest[: MOST_RANKS - len(shown)])
    return shown


def _place(report: Report, host_of: dict[int, str], shown: set[int]) -> tuple[list[Box], list[Dot]]:
    members: dict[str, list[int]] = {}
    for rank in sorted(shown):
        members.setdefault(host_of[rank], []).append(rank)
    blamed_ranks = wording.ranks_at_fault(report)
    blamed_hosts = {host for finding in report.findings for host in finding.hosts}
    pitch = _PITCH if len(shown) > MOST_RANKS // 2 else _WIDE_PITCH
    boxes, dots, x = [], [], 0.0
    for host, ranks in members.items():
        label = clip(inert(host), _LONGEST_NAME) or "unknown host"
        width = max(len(ranks) * pitch, len(label) * _LETTER) + 2 * _PADDING
        first = x + (width - (len(ranks) - 1) * pitch) / 2
        dots += [Dot(first + index * pitch, rank, rank in blamed_ranks) for index, rank in enumerate(ranks)]
        boxes.append(Box(x, width, host, label, host in blamed_hosts))
        x += width + _GAP
    return boxes, dots


def _connect(report: Report, host_of: dict[int, str], x_of: dict[int, float], rest: Box | None) -> list[Arc]:
    """One arc for each pair of places and transport, whatever the direction. Broken ones are drawn last."""
    elsewhere = rest.x + rest.width / 2 if rest else 0.0
    arcs: dict[tuple[float, float, str], Arc] = {}
    for link in sorted(report.links, key=lambda link: link.broken):
        start, end = sorted(x_of.get(rank, elsewhere) for rank in (link.source, link.target))
        if start != end:
            rise = 4 + 3.2 * math.sqrt(end - start)
            inside = host_of[link.source] == host_of[link.target]
            arcs[start, end, link.transport] = Arc(start, end, rise if inside else -rise, link)
    return sorted(arcs.values(), key=lambda arc: arc.link.broken)
