"""Decides, from what the nodes report, when a job is stalled or over, and why.

The leader's judge speaks for all. Every other node has one too, which hears its own node and acts
only when the leader is gone or silent.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rankup import records
from rankup.diagnosis.snapshot import Snapshot, group_stacks
from rankup.diagnosis.stall import Stall, find_stall, who_waits
from rankup.report import Finding, Host, Report
from rankup.run import blame, messages
from rankup.run.messages import Casualty, Pulse, Sighting, Verdict
from rankup.wire.team import HEARTBEAT, LEFT, Message, Team

# How long to wait after a failure: for ranks that fail alike, for the failure behind an echo, and for
# a rank that is on its way out with a status yet to tell.
_FELLOWS, _BEHIND_AN_ECHO, _ON_ITS_WAY_OUT = 0.2, 1.5, 10.0
_SURVEY_TIME = 8.0
_LOST_AFTER = 4 * HEARTBEAT
# A failure that the launcher neither ends the job for nor restarts it for is shown after this long.
_UNANSWERED_FAILURE = 10.0
_MOST_WARNINGS = 20


@dataclass(frozen=True)
class Patience:
    stall_after: float = 30.0
    kill_after: float | None = None


@dataclass
class _Survey:
    number: int
    asked_at: float
    answers: dict[int, tuple[Snapshot, ...]] = field(default_factory=dict)


class Judge:
    def __init__(
        self, team: Team, patience: Patience, elastic: bool, link_is_down: Callable[[], bool]
    ) -> None:
        """An `elastic` job outlives the loss of a node."""
        self._team, self._elastic, self._link_is_down = team, elastic, link_is_down
        self._kill_after = patience.kill_after
        self._stall_after = min(patience.stall_after, patience.kill_after or patience.stall_after)
        self._progress_at = self._movement_at = time.monotonic()
        self._survey: _Survey | None = None
        self._surveyed_at, self._surveys = 0.0, 0
        self._snapshots: list[Snapshot] = []
        self._stall: Stall | None = None
        self._noted: set[str] = set()
        self._casualties: list[Casualty] = []
        self._casualty_at = 0.0
        self._casualty_shown = self._restartable = False
        # A cause that is known without a casualty: a lost node, or a stall that the ranks were ended for.
        self._known_cause: Finding | None = None
        self._doomed_at: float | None = None
        self._ended: set[int] = set()
        self._left: set[int] = set()
        self._warnings: list[Finding] = []
        self._concluded = False

    def hear(self, message: Message) -> None:
        sender, kind, body = message
        now = time.monotonic()
        if kind == messages.PULSE:
            self._movement_at = now
            if records.decode(Pulse, body).collectives:
                self._progress_at = now
        elif kind == messages.SIGHTING:
            sighting = records.decode(Sighting, body)
            if self._survey and sighting.survey == self._survey.number:
                self._survey.answers[sender] = sighting.snapshots
        elif kind == messages.CASUALTY:
            self._on_casualty(sender, records.decode(Casualty, body), now)
        elif kind == messages.RESTARTED and not self._doomed_at:
            self._show_failure("restarting after a failure")
            self._casualties, self._known_cause, self._stall = [], None, None
        elif kind == messages.ENDED:
            self._ended.add(sender)
        elif kind == LEFT:
            self._on_left(sender, now)

    def deliberate(self) -> None:
        """Called many times a second."""
        if self._concluded or not (self._team.leads or self._is_lost(0) or self._is_leaving()):
            return
        now = time.monotonic()
        self._close_survey(now)
        if self._doomed_at:
            self._weigh_failure(now, self._doomed_at)
        elif self._ended.issuperset(set(self._audience()) - self._left):
            self._weigh_success(now)
        else:
            self._weigh_stall(now)

    def _on_casualty(self, sender: int, casualty: Casualty, now: float) -> None:
        if not self._casualties:
            self._casualty_at, self._casualty_shown = now, False
        self._casualties.append(casualty)
        self._restartable = casualty.restartable or self._elastic
        # An elastic job outlives any rank, and any node but the one that holds the store.
        node_ends = casualty.rank is None and sender in (0, self._team.index)
        if casualty.fatal and (node_ends or not self._elastic):
            self._doomed_at = self._doomed_at or now

    def _on_left(self, node: int, now: float) -> None:
        self._left.add(node)
        if self._elastic and node != 0:
            self._send(messages.NOTE, f"{self._team.nodes[node].hostname} has left the job")
        elif not self._doomed_at and node not in self._ended:
            what = "is gone: rankup was killed there, or the host restarted."
            self._known_cause, self._doomed_at = self._team.blame("job-killed", [node], what), now

    def _weigh_failure(self, now: float, doomed_at: float) -> None:
        if self._surveyed_at < (self._casualty_at or doomed_at):
            self._start_survey(now)
        waited, surveying = now - doomed_at, self._survey is not None
        first = blame.first_failure(self._casualties)
        if first and first.how == "signalled":
            ready = not surveying or waited > _FELLOWS
        elif first or self._known_cause:
            ready = waited > (_BEHIND_AN_ECHO if surveying else _FELLOWS)
        elif any(snapshot.state == "exiting" for snapshot in self._snapshots) and waited < _ON_ITS_WAY_OUT:
            ready = False
            if now - self._surveyed_at > _FELLOWS:
                self._start_survey(now)
        else:
            nothing_left = len(self._ended) == len(self._audience())
            ready = not surveying and (nothing_left or waited > _BEHIND_AN_ECHO)
        if ready:
            passed_on = -first.status if first and first.how == "signalled" else signal.SIGTERM
            self._conclude(*self._root_cause(), passed_on)

    def _weigh_success(self, now: float) -> None:
        if self._surveyed_at < self._progress_at or not self._surveys:
            self._start_survey(now)
        elif not self._survey:
            self._show_failure("the job ended well, after a failure")
            self._conclude(None, 0)

    def _weigh_stall(self, now: float) -> None:
        unsurveyed_casualty = self._casualties and self._surveyed_at < self._casualty_at
        after_casualty = self._casualties and not self._restartable
        threshold = min(self._stall_after, 2.0) if after_casualty else self._stall_after
        still_for = now - self._progress_at
        due = still_for >= threshold and now - self._surveyed_at > min(max(still_for / 10, 1.0), 10.0)
        if due or unsurveyed_casualty:
            self._start_survey(now)
        if self._casualties and now - self._casualty_at > _UNANSWERED_FAILURE:
            self._show_failure("the job goes on after a failure")

        # Only a survey that began well after the last progress shows a stall.
        stall = (
            self._stall if self._surveyed_at - self._progress_at >= threshold and not self._survey else None
        )
        if stall is None:
            return
        if not stall.someone_waits:
            still_for = now - max(self._movement_at, self._progress_at)
        overdue = self._kill_after is not None and still_for >= self._kill_after
        if overdue or (stall.hopeless and not (self._casualties and self._restartable)):
            self._end_stall(stall, now)
        elif still_for >= self._stall_after and stall.place not in self._noted:
            self._noted.add(stall.place)
            self._warn(stall.finding)
            self._send(messages.NOTE, f"no progress for {still_for:.0f} s. {stall.finding.summary}")

    def _end_stall(self, stall: Stall, now: float) -> None:
        if not self._casualties:
            self._known_cause = stall.finding
        if self._restarts_left() and not self._lost_nodes():
            self._progress_at = now
            self._send(messages.RECYCLE, None)
        else:
            self._conclude(*self._root_cause())

    def _restarts_left(self) -> bool:
        return any(snapshot.restartable for snapshot in self._snapshots)

    def _root_cause(self) -> tuple[Finding, int]:
        if self._known_cause:
            return self._known_cause, 1
        stall = self._stall.finding if self._stall and self._stall.someone_waits else None
        return blame.blame(self._casualties, self._snapshots, stall)

    def _show_failure(self, heading: str) -> None:
        """A failure that does not end the job is still shown, since its traceback was held back."""
        if self._casualty_shown or not (self._team.leads and any(map(blame.is_failure, self._casualties))):
            return
        self._casualty_shown = True
        finding = self._root_cause()[0]
        self._warn(finding)
        self._send(messages.NOTE, f"{heading}. {finding.summary}\n{finding.traceback}".rstrip())

    def _start_survey(self, now: float) -> None:
        if not self._survey:
            self._surveys += 1
            self._survey, self._surveyed_at = _Survey(self._surveys, now), now
            self._send(messages.SURVEY, self._surveys)

    def _close_survey(self, now: float) -> None:
        survey = self._survey
        if survey is None:
            return
        owing = [node for node in self._audience() if node not in survey.answers and not self._is_lost(node)]
        if owing and now - survey.asked_at < _SURVEY_TIME:
            return
        self._survey = None
        seen = [snapshot for snapshots in survey.answers.values() for snapshot in snapshots]
        # A script that spawns the real ranks may have a rank's variables itself.
        by_rank = {snapshot.rank: snapshot for snapshot in sorted(seen, key=lambda each: each.joined)}
        self._snapshots = [by_rank[rank] for rank in sorted(by_rank)]
        # A verdict on part of the ranks would blame the rest.
        self._stall = None if owing else self._lost_contact() or find_stall(self._snapshots)

    def _lost_contact(self) -> Stall | None:
        lost = self._lost_nodes()
        if not lost:
            return None
        here = self._team.nodes[self._team.index].hostname
        if self._link_is_down():
            finding = self._team.blame("peer-unreachable", [self._team.index], "has lost its network link.")
        else:
            what = f"fell silent, as seen from {here}: the link is cut, or the host is down or frozen."
            finding = self._team.blame("peer-unreachable", lost, what)
        if waiting := who_waits(self._snapshots):
            finding = replace(finding, summary=f"{finding.summary}\nMeanwhile {waiting}.")
        return Stall(finding, f"lost {lost}")

    def _lost_nodes(self) -> list[int]:
        peers = range(1, self._team.size) if self._team.leads else [0]
        return [node for node in peers if self._is_lost(node) and node not in self._left | self._ended]

    def _is_lost(self, node: int) -> bool:
        return node in self._left or self._team.silence(node) > _LOST_AFTER

    def _is_leaving(self) -> bool:
        """A node that leaves an elastic job concludes for itself."""
        return self._elastic and self._doomed_at is not None

    def _audience(self) -> range | list[int]:
        return range(self._team.size) if self._team.leads else [self._team.index]

    def _send(self, kind: str, body: Any) -> None:
        self._team.send(kind, body, to=self._audience())

    def _warn(self, finding: Finding) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(finding)

    def _conclude(self, finding: Finding | None, status: int, passed_on: int = signal.SIGTERM) -> None:
        self._concluded = True
        report = Report(
            "run",
            "failed" if finding else "ok",
            findings=(finding,) if finding else (),
            warnings=tuple(
                each
                for each in self._warnings
                if not finding or (each.cause, each.ranks) != (finding.cause, finding.ranks)
            ),
            hosts=tuple(map(Host, dict.fromkeys(node.hostname for node in self._team.nodes))),
            ranks=tuple(snapshot.progress() for snapshot in self._snapshots),
            stacks=group_stacks(self._snapshots) if finding else (),
        )
        self._send(messages.VERDICT, Verdict(report, status, int(passed_on)))
