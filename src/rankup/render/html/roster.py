"""How far each rank got: a bar for each stage, and a cell for each rank in its stage's shade."""

from __future__ import annotations

from dataclasses import dataclass

from rankup.render import tables, wording
from rankup.report import Rank, Report

_MOST_BARS = 10
_MOST_NAMED_HOSTS = 160
_SHADES = 5


@dataclass(frozen=True)
class Bar:
    stage: tables.Stage
    shade: int
    percent: float
    at_fault: list[int]


@dataclass(frozen=True)
class Cell:
    rank: Rank
    shade: int
    at_fault: bool


@dataclass(frozen=True)
class Roster:
    bars: list[Bar]
    stages_left_out: int
    hosts: dict[str, list[Cell]]
    names_fit: bool


def draw(report: Report) -> Roster | None:
    if not any(rank.phase for rank in report.ranks):
        return None
    blamed = wording.ranks_at_fault(report)
    stages = tables.stages(report.ranks)
    steps = sorted({stage.step for stage in stages}, reverse=True)
    # Shade 0 is for the furthest; any rank behind those is at least one shade lighter.
    shades = {step: -(-index * (_SHADES - 1) // max(len(steps) - 1, 2)) for index, step in enumerate(steps)}
    bars = [
        Bar(
            stage,
            shades[stage.step],
            100 * len(stage.ranks) / len(report.ranks),
            sorted(blamed & {*stage.ranks}),
        )
        for stage in stages
    ]
    telling = sorted(bars, key=lambda bar: (not bar.at_fault, bar is not bars[0], -bar.percent))[:_MOST_BARS]
    hosts: dict[str, list[Cell]] = {}
    for rank in sorted(report.ranks, key=lambda rank: rank.rank):
        hosts.setdefault(rank.host, []).append(Cell(rank, shades[rank.step], rank.rank in blamed))
    return Roster(
        bars=sorted(telling, key=lambda bar: bar.stage.step),
        stages_left_out=len(bars) - len(telling),
        hosts=hosts,
        names_fit=len(hosts) <= _MOST_NAMED_HOSTS,
    )
