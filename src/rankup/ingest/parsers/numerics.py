"""Notices a loss or gradient norm that has stopped being a number, in a job that raises no error for it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rankup.ingest.lines import Line
from rankup.ingest.parsers.endings import step_of
from rankup.ingest.quotes import Quote, Quoter

_VALUE = re.compile(
    r"(?<![a-z])(?:(loss)|g(?:rad(?:ient)?)?[ _-]?norm)[\s'\"]{0,2}(?:[:=]|\bis\b)?\s?(?:tensor\()?['\"]?"
    r"(?:(-?nan|-?inf)\b|-?\d+\.\d|\d+e)"
)
_NOT_TRAINING = re.compile(r"(?:best|min|eval|val|valid|validation|test)[\w/ ]{0,8}$")
_SCALER = re.compile(r"(?:loss.?scale|grad.?scale|scaler)\D{0,24}(\d+)")
_SKIPPED = re.compile(r"loss scale: .*number of skipped iterations: [1-9]")
_LOSS_REPORTS = 3
_GRADIENT_REPORTS = 5
# A loss scaler halves its scale after each overflow, and starts from 2**32 at most.
_GRADIENT_REPORTS_WITH_SCALER = 40


@dataclass
class Streak:
    """Consecutive reports of one value, none of them finite."""

    first: Quote
    last: Quote
    steps: set[str] = field(default_factory=set)


class Numerics:
    """The streaks that each source ends in."""

    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self._streaks: dict[tuple[object, bool], Streak] = {}  # by speaker, and whether it is the loss
        self._has_scaler = False
        self._latest = ""  # the source of the latest streak

    def observe(self, line: Line) -> None:
        """Learn from a line of the job's output."""
        text = line.body.lower()
        if "scale" in text and (scale := _SCALER.search(text)):
            self._has_scaler = scale[1] not in ("0", "1")
        if "loss" not in text and "norm" not in text:
            return
        finite: dict[bool, bool] = {}
        for value in _VALUE.finditer(text):
            if not _NOT_TRAINING.search(text, max(0, value.start() - 20), value.start()):
                finite.setdefault(bool(value[1]), not value[2])
        if _SKIPPED.search(text):
            finite.setdefault(False, False)  # Megatron prints no norm where it skipped every step
        for is_loss, is_finite in finite.items():
            key = (line.speaker, is_loss)
            if is_finite:
                self._streaks.pop(key, None)
                continue
            quote = self._quoter.quote()
            streak = self._streaks.setdefault(key, Streak(quote, quote))
            streak.last, self._latest = quote, line.source
            if len(streak.steps) < _GRADIENT_REPORTS_WITH_SCALER:
                streak.steps.add(step_of(line))

    def skip(self, source: str) -> None:
        """Lines of `source` were not read, and may have held finite values."""
        if self._latest == source:
            self._streaks = {key: it for key, it in self._streaks.items() if it.last.line.source != source}
            self._latest = ""

    def diverged(self) -> tuple[str, Streak] | None:
        """Which value stayed non-finite for longer than overflows last, and where."""
        gradient_reports = _GRADIENT_REPORTS_WITH_SCALER if self._has_scaler else _GRADIENT_REPORTS
        for (_, is_loss), streak in sorted(self._streaks.items(), key=lambda item: not item[0][1]):
            if len(streak.steps) >= (_LOSS_REPORTS if is_loss else gradient_reports):
                return "loss" if is_loss else "gradient norm", streak
        return None
