"""Bandwidth and time against message size, a curve for each backend."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rankup.phrases import byte_size
from rankup.render import tables

WIDTH = 400
HEIGHT = 210

_MOST_TICKS = 6


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: dict[str, list[Point]]


def draw(sweep: tables.Sweep) -> list[Chart]:
    """The charts of a sweep. One size makes no curve, and a barrier has no bandwidth."""
    sizes = [size for size in sweep.sizes if size > 0]
    if len(sizes) < 2:
        return []
    first, last = math.log2(sizes[0]), math.log2(sizes[-1])
    x_of = {size: WIDTH * (math.log2(size) - first) / (last - first) for size in sizes}
    charts = (
        _chart("Bus bandwidth, GB/s", sweep, "busbw", x_of, logarithmic=False),
        _chart("Time (lower is better)", sweep, "time_us", x_of, logarithmic=True),
    )
    return [chart for chart in charts if chart]


def _chart(
    title: str, sweep: tables.Sweep, measure: str, x_of: dict[int, float], logarithmic: bool
) -> Chart | None:
    series = {
        backend: {
            size: value
            for size, point in sorted(points.items())
            if size in x_of and 0 < (value := getattr(point, measure)) < math.inf
        }
        for backend, points in sweep.series.items()
    }
    values = [value for points in series.values() for value in points.values()]
    if not values:
        return None
    ticks = _decades(min(values), max(values)) if logarithmic else _round_steps(max(values))
    spell = _duration if logarithmic else "{:.4g}".format

    def y_of(value: float) -> float:
        at, low, high = (math.log10(each) if logarithmic else each for each in (value, ticks[0], ticks[-1]))
        return HEIGHT * (high - at) / (high - low)

    return Chart(
        title,
        x_ticks=[(x, byte_size(size)) for size, x in x_of.items()][:: -math.ceil(len(x_of) / _MOST_TICKS)],
        y_ticks=[(y_of(tick), spell(tick)) for tick in ticks],
        curves={
            backend: [
                Point(x_of[size], y_of(value), f"{backend}, {byte_size(size)}: {spell(value)}")
                for size, value in points.items()
            ]
            for backend, points in series.items()
        },
    )


def _duration(microseconds: float) -> str:
    unit, size = ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("µs", 1.0)
    return f"{microseconds / size:.4g} {unit}"


def _decades(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)]


def _round_steps(high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(high / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * _MOST_TICKS >= high)
    return [step * index for index in range(math.ceil(high / step) + 1)]
