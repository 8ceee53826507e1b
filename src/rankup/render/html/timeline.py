"""A job's life from left to right: its attempts and stalls, and below them how much each rank waited."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from rankup.cause_id import CauseId
from rankup.phrases import duration, name_numbers
from rankup.report import HEALTHY, Attempt, Report, Waiting

SHADES = 5

_MOST_ROWS = 32
_MOST_LABELS = 8
_MOST_TICKS = 5
_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800)


@dataclass(frozen=True)
class Stretch:
    """`left` and `width` are CSS percentages of the job's whole time."""

    left: str
    width: str
    style: str
    title: str


@dataclass(frozen=True)
class TimelineRow:
    label: str
    is_slow: bool
    stretches: list[Stretch]


@dataclass(frozen=True)
class Timeline:
    ticks: list[tuple[str, str]]
    attempts: list[Stretch]
    lanes: list[TimelineRow]
    ranks_in_a_lane: int


@dataclass(frozen=True)
class _Scale:
    total: float

    def percent(self, seconds: float) -> str:
        return f"{100 * min(_sane(seconds) / self.total, 1):.2f}%"

    def stretch(self, start: float, seconds: float, style: str, title: str) -> Stretch:
        when = f"{duration(_sane(seconds))} from {duration(_sane(start))}"
        width = min(_sane(seconds), self.total - _sane(start))
        return Stretch(self.percent(start), self.percent(width), style, f"{title}: {when}")


def draw(report: Report) -> Timeline | None:
    ends = [_sane(each.start) + _sane(each.seconds) for each in report.attempts]
    ends += [_sane(each.start) + _sane(each.seconds) for each in report.waiting]
    if not any(ends):
        return None
    scale = _Scale(max(ends))
    ranks = max((len(each.shares) for each in report.waiting), default=0)
    together = math.ceil(ranks / _MOST_ROWS)
    return Timeline(_ticks(scale), _attempts(report.attempts, scale), _lanes(report, ranks, scale), together)


def _ticks(scale: _Scale) -> list[tuple[str, str]]:
    weeks = _STEPS[-1] * math.ceil(scale.total / _MOST_TICKS / _STEPS[-1])
    step = next(each for each in (*_STEPS, weeks) if each * _MOST_TICKS >= scale.total)
    return [(scale.percent(at), duration(at)) for at in range(0, math.ceil(scale.total * 0.93), step)]


def _attempts(attempts: tuple[Attempt, ...], scale: _Scale) -> list[Stretch]:
    """In the order in which they are painted."""
    drawn = [
        scale.stretch(each.start, each.seconds, "running", f"attempt {each.number}") for each in attempts
    ]
    for earlier, later in itertools.pairwise(attempts):
        end = earlier.start + earlier.seconds
        drawn.append(scale.stretch(end, _training_again(earlier, later) - end, "restart", "restart"))
    for each in attempts:
        drawn += [scale.stretch(stall.start, stall.seconds, "stall", "stall") for stall in each.stalls]
    for each in attempts:
        if each.cause != HEALTHY:
            title = f"attempt {each.number} failed: {each.cause}"
            drawn.append(Stretch(scale.percent(each.start + each.seconds), "0%", "failure", title))
    return drawn


def _training_again(earlier: Attempt, later: Attempt) -> float:
    """Most of a restart is the next attempt's imports and set-up. Its lost time began with any last stall."""
    end = earlier.start + earlier.seconds
    stopped = next((each.start for each in earlier.stalls[-1:] if each.start + each.seconds > end - 1), end)
    never_trained = earlier.lost_seconds >= later.start - earlier.start
    resumed = (earlier.start if never_trained else stopped) + earlier.lost_seconds
    return min(max(resumed, later.start), later.start + later.seconds)


def _lanes(report: Report, ranks: int, scale: _Scale) -> list[TimelineRow]:
    together = max(math.ceil(ranks / _MOST_ROWS), 1)
    slow = {rank for each in report.warnings if each.cause == CauseId.SLOW_RANK for rank in each.ranks}
    bands = [range(first, min(first + together, ranks)) for first in range(0, ranks, together)]
    lanes = []
    for index, band in enumerate(bands):
        named = slow.intersection(band)
        labelled = named or index % math.ceil(len(bands) / _MOST_LABELS) == 0
        stretches = [drawn for each in report.waiting if (drawn := _least_wait(each, band, scale))]
        lanes.append(
            TimelineRow(name_numbers("rank", named or band, 1) if labelled else "", bool(named), stretches)
        )
    return lanes


def _least_wait(waiting: Waiting, band: range, scale: _Scale) -> Stretch | None:
    """A late rank is the one that does not wait, so an average over the band would hide it."""
    shares = zip(waiting.shares[band.start : band.stop], band, strict=False)
    known = [(min(_sane(share), 1.0), rank) for share, rank in shares if share is not None]
    if not known:
        return None
    share, rank = min(known)
    shade = min(int(share * 10), SHADES - 1)
    return scale.stretch(waiting.start, waiting.seconds, f"wait-{shade}", f"rank {rank} waited {share:.0%}")


def _sane(number: float) -> float:
    """A report may come from anywhere."""
    return min(number, 1e10) if number > 0 else 0.0
