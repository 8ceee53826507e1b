"""The events that --on-event hears of, from a job's entries."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rankup.job import events
from rankup.job.events import Entry
from rankup.job.state import JobState
from rankup.phrases import count, duration
from rankup.report import Finding, Report

EventName = Literal["started", "stalled", "resumed", "slow-rank", "restarted", "failed", "finished"]


@dataclass(frozen=True)
class Notification:
    """`what` completes a sentence about the job. `repeat` marks a stall at a place that has had one."""

    event: EventName
    what: str
    attempt: int
    finding: Finding | None = None
    repeat: bool = False
    exit_status: int | None = None


class Notifier:
    """An observer, for node 0."""

    def __init__(self, notify: Callable[[Notification], None]) -> None:
        self._notify = notify
        self._started = self._has_failed = False
        self._stalled_since = 0.0
        # What the open stall was last blamed on.
        self._blamed: object = None

    def __call__(self, entry: Entry, state: JobState) -> None:
        if notification := self._read(entry, state):
            self._notify(notification)

    def _read(self, entry: Entry, state: JobState) -> Notification | None:
        what, attempt = entry.what, state.attempt.number
        if isinstance(what, events.Start) and not self._started:
            self._started = True
            return Notification("started", f"has started on {count(len(state.members), 'node')}.", attempt)
        if isinstance(what, events.Stalled):
            return self._on_stall(what, entry.at, attempt)
        if isinstance(what, events.Resumed):
            self._blamed = None
            return Notification(
                "resumed", f"goes on after {duration(entry.at - self._stalled_since)}.", attempt
            )
        if isinstance(what, events.WarnSlow):
            return Notification("slow-rank", f"is slowed down. {what.finding.summary}", attempt, what.finding)
        if isinstance(what, events.Restart):
            self._blamed, self._has_failed = None, False
            finding, decision = next(iter(what.report.findings), None), what.report.attempts[0].decision
            why = f"has had a failure. {decision} {finding.summary}" if finding else f"grows. {decision}"
            return Notification("restarted", why, attempt + 1, finding)
        self._has_failed |= isinstance(what, events.Failed)
        # Each node reports that of its own launcher.
        if isinstance(what, events.LauncherRestarted) and self._has_failed:
            self._has_failed = False
            return Notification("restarted", "was restarted by its launcher, after a failure.", attempt)
        return None

    def _on_stall(self, stalled: events.Stalled, at: float, attempt: int) -> Notification | None:
        finding, before = stalled.stall.hang.finding, self._blamed
        self._blamed = finding.cause, finding.ranks
        if before == self._blamed:
            return None
        if before is None:
            self._stalled_since = stalled.stall.since
        where = " in part" if stalled.stall.partial else ""
        what = f"has stood still{where} for {duration(at - self._stalled_since)}. {finding.summary}"
        return Notification("stalled", what, attempt, finding, repeat=not stalled.note)


def of_the_end(report: Report, status: int, seconds: float) -> Notification:
    attempt = report.attempts[-1].number if report.attempts else 0
    if report.status != "failed" and not status:
        return Notification("finished", f"has finished after {duration(seconds)}.", attempt, exit_status=0)
    finding = report.findings[0] if report.status == "failed" and report.findings else None
    why = finding.summary if finding else f"Its exit status is {status}."
    return Notification(
        "failed", f"has failed after {duration(seconds)}. {why}", attempt, finding, False, status
    )
