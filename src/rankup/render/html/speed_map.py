"""The map of speeds: hosts on a ring, with a chord for each link that was timed and a cell for each GPU.

A large job is cut down to its weak hosts and their partners.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rankup.phrases import clip, inert
from rankup.render import tables, wording
from rankup.report import Report, Speed

MOST_HOSTS = 24

_LONGEST_NAME, _MOST_GPUS = 18, 16
_LETTER, _CELL = 7.4, 13
_SMALLEST_RADIUS, _ROW = 120, 36


@dataclass(frozen=True)
class HostMark:
    """Its label is on the outer `side`, 1 or -1. `cells` has the x and the speed of each GPU."""

    x: float
    y: float
    name: str
    label: str
    side: int
    weak: bool
    cpu: Speed | None
    cells: list[tuple[float, Speed]]


@dataclass(frozen=True)
class Chord:
    start: HostMark
    end: HostMark
    speed: Speed


@dataclass(frozen=True)
class SpeedMap:
    half_width: float
    half_height: float
    hosts: list[HostMark]
    chords: list[Chord]
    left_out: int


def draw(report: Report) -> SpeedMap | None:
    if not any(speed.peers for speed in report.speeds) and len(report.speeds) < 2:
        return None
    slowest_first = tables.slowest_first(report.speeds)
    weak = [host for each in (*report.findings, *report.warnings) if not each.pairs for host in each.hosts]
    timed = dict.fromkeys(host for speed in slowest_first for host in speed.hosts)
    chosen = list(dict.fromkeys([*(host for host in weak if host in timed), *timed]))[:MOST_HOSTS]
    own: dict[str, list[Speed]] = defaultdict(list)
    for speed in report.speeds:
        if speed.kind != "link" and speed.hosts:
            own[speed.hosts[0]].append(speed)
    # Where the ring is flat, neighbours' labels would collide. So the hosts are evenly spaced in height.
    right = math.ceil(len(chosen) / 2)
    radius = max(_SMALLEST_RADIUS, (right + 1) * _ROW / 2) if len(chosen) > 2 else _ROW
    marks = {}
    for index, name in enumerate(sorted(chosen, key=wording.natural_order)):
        side, row, rows = (1, index, right) if index < right else (-1, index - right, len(chosen) - right)
        y = side * radius * (2 * (row + 0.5) / rows - 1)
        x = side * math.sqrt(radius**2 - y**2) * 0.85 if len(chosen) > 1 else -60
        marks[name] = _mark(x, y, side, name, name in weak, own[name])
    # Of the links of several rails, the slowest stands for the pair. It is drawn last.
    links = {frozenset(each.hosts): each for each in reversed(slowest_first) if len(each.hosts) == 2}
    chords = [
        Chord(marks[each.hosts[0]], marks[each.hosts[1]], each)
        for pair, each in links.items()
        if pair <= marks.keys()
    ]
    widest = max(
        (max(len(each.label) * _LETTER, len(each.cells) * _CELL) for each in marks.values()), default=0
    )
    chords.sort(key=lambda chord: chord.speed.slow)
    return SpeedMap(
        radius * 0.85 + widest + 20, radius + 16, list(marks.values()), chords, len(timed) - len(marks)
    )


def _mark(x: float, y: float, side: int, name: str, weak: bool, speeds: Sequence[Speed]) -> HostMark:
    gpus = sorted((each for each in speeds if each.kind == "gpu"), key=lambda each: each.gpus)[:_MOST_GPUS]
    first = x + 15 if side > 0 else x - 13 - len(gpus) * _CELL
    cpu = next((each for each in speeds if each.kind == "cpu"), None)
    cells = [(first + index * _CELL, each) for index, each in enumerate(gpus)]
    return HostMark(x, y, name, clip(inert(name), _LONGEST_NAME), side, weak, cpu, cells)
