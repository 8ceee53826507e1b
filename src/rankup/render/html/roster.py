"""How far each rank got: a bar for each stage, and a cell for each rank in its stage's shade."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rankup.render import tables, wording
from rankup.report import Rank, Report

_MOST_BARS = 10
_MOST_NAMED_HOSTS = 160
_SHADES = 5


@dataclass(frozen=True)
class Bar:
    stage: tables.RanksAtPlace
    shade: int
    percent: float
    at_fault: list[int]


@dataclass(frozen=True)
class Cell:
    rank: Rank
    shade: int
    at_fault: bool


@dataclass(frozen=True)
class ProgressFigure:
    bars: list[Bar]
    stages_left_out: int
    hosts: dict[str, list[Cell]]
    names_fit: bool


def draw(report: Report) -> ProgressFigure | None:
    if not any(rank.phase for rank in report.ranks):
        return None
    blamed = wording.ranks_at_fault(report)
    stages = tables.stages(report.ranks)
    # Steps only order the ranks: 2 is not twice as far as 1. So a bar's length is its step's place.
    steps = sorted({stage.step for stage in stages})
    lengths = {step: 100 * place / len(steps) for place, step in enumerate(steps, 1)}
    shades = {
        step: math.ceil(behind * (_SHADES - 1) / max(len(steps) - 1, 2))
        for behind, step in enumerate(reversed(steps))
    }
    bars = [
        Bar(stage, shades[stage.step], lengths[stage.step], sorted(blamed.intersection(stage.ranks)))
        for stage in stages
    ]
    telling = sorted(bars, key=lambda bar: (not bar.at_fault, bar is not bars[0], -len(bar.stage.ranks)))
    hosts: dict[str, list[Cell]] = {}
    for rank in sorted(report.ranks, key=lambda rank: rank.rank):
        hosts.setdefault(rank.host, []).append(Cell(rank, shades[rank.step], rank.rank in blamed))
    return ProgressFigure(
        bars=sorted(telling[:_MOST_BARS], key=lambda bar: bar.stage.step),
        stages_left_out=len(telling[_MOST_BARS:]),
        hosts=hosts,
        names_fit=len(hosts) <= _MOST_NAMED_HOSTS,
    )
