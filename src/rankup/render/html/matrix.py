"""The reachability matrix: a row for each host that dials, and a column for each host dialled."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from rankup.phrases import clip, inert
from rankup.render import tables, wording
from rankup.report import Report, Route

_SIDE = 400
_LARGEST_CELL = 40
_SMALLEST_FAULT = 4  # A bad route stays visible however many hosts there are.
_LINE = 13
_LETTER = 6.8
_LONGEST_NAME = 20


@dataclass
class Tile:
    """Neighbouring cells of one row with the same outcome."""

    x: float
    y: float
    width: float
    height: float
    route: Route


@dataclass(frozen=True)
class Matrix:
    side: float
    margin: float
    roomy: bool
    labels: list[tuple[float, str]]
    patches: list[Tile]
    outcomes: dict[str, int]


def draw(report: Report) -> Matrix | None:
    if not report.routes:
        return None
    # A pair may be tried on several interfaces. The worst outcome is the one to see.
    by_severity = sorted(report.routes, key=lambda route: tables.SEVERITY[route.outcome])
    worst = {(route.source, route.target): route for route in by_severity}
    hosts = sorted({host for pair in worst for host in pair}, key=wording.natural_order)
    index = {host: number for number, host in enumerate(hosts)}
    cell = min(float(_LARGEST_CELL), _SIDE / len(hosts))
    roomy = cell >= _LINE
    patches: list[Tile] = []
    previous = None
    for row, column, route in sorted((index[a], index[b], route) for (a, b), route in worst.items()):
        size = max(cell, _SMALLEST_FAULT) if route.outcome in ("failed", "warning") else cell
        if not roomy and previous == (row, column - 1, route.outcome):
            patches[-1].width += cell
        else:
            inset = (cell - size) / 2
            patches.append(Tile(column * cell + inset, row * cell + inset, size, size, route))
        previous = (row, column, route.outcome)
    labels = _labels(hosts if roomy else _worst_hosts(report, hosts), index, cell)
    return Matrix(
        side=cell * len(hosts),
        margin=max(len(name) for _, name in labels) * _LETTER + 12,
        roomy=roomy,
        labels=labels,
        patches=sorted(patches, key=lambda patch: tables.SEVERITY[patch.route.outcome]),
        outcomes=Counter(route.outcome for route in report.routes),
    )


def _worst_hosts(report: Report, hosts: list[str]) -> list[str]:
    """The hosts that most deserve a label: those with many bad routes, then the first and the last."""
    bad = [route for route in report.routes if route.outcome in ("failed", "warning")]
    counts = Counter(host for route in bad for host in (route.source, route.target)).most_common(8)
    return [host for host, number in counts if 2 * number > counts[0][1]] + [hosts[0], hosts[-1]]


def _labels(wanted: list[str], index: dict[str, int], cell: float) -> list[tuple[float, str]]:
    labels: list[tuple[float, str]] = []
    for host in wanted:
        middle = (index[host] + 0.5) * cell
        if all(abs(middle - taken) > _LINE - 1 for taken, _ in labels):
            labels.append((middle, clip(inert(host), _LONGEST_NAME)))
    return labels
