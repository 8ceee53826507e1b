"""Decides, from what the nodes report, when a job is stalled or over, and why.

The leader's judge speaks for all. Every other node has one too, which hears its own node and acts
only when the leader is gone or silent.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankup import records
from rankup.agent import blame, messages
from rankup.agent.messages import Casualty, Pulse, Sighting, Verdict
from rankup.agent.survey import Surveyor
from rankup.control.cluster import LEFT, Cluster, Message
from rankup.diagnose.progress import group_stacks, progress
from rankup.job.hang import Hang, HangKind
from rankup.report import Finding, Host, Report

# How long to wait after a failure: for ranks that fail alike, for the failure behind an echo, and for
# a rank that is on its way out with a status yet to tell.
_FELLOWS, _BEHIND_AN_ECHO, _ON_ITS_WAY_OUT = 0.2, 1.5, 10.0
# After a rank's death, this much standing still is a stall.
_STALL_AFTER_A_DEATH = 2.0
# A failure that the launcher neither ends the job for nor restarts it for is shown after this long.
_UNANSWERED_FAILURE = 10.0
# How long a note on a stall may wait for two surveys that agree.
_SECOND_LOOK = 3.0
# When every rank stands in an operation for this long, they may disagree, so look before --stall-after.
_EARLY_LOOK = 1.5
_MOST_WARNINGS = 20


@dataclass(frozen=True)
class Patience:
    stall_after: float = 30.0
    kill_after: float | None = None

    @property
    def first_look(self) -> float:
        return min(self.stall_after, self.kill_after or self.stall_after)


class Judge:
    def __init__(
        self, cluster: Cluster, patience: Patience, elastic: bool, link_is_down: Callable[[], bool]
    ) -> None:
        """An `elastic` job outlives the loss of a node."""
        self._cluster, self._patience, self._elastic = cluster, patience, elastic
        self._surveyor = Surveyor(cluster, link_is_down)
        self._progress_at = self._movement_at = time.monotonic()
        self._pulses: dict[int, Pulse] = {}
        self._early_look, self._looked_early = _EARLY_LOOK, False
        self._noted: set[tuple[HangKind, str, str]] = set()
        self._warnings: list[Finding] = []
        self._casualties: list[Casualty] = []
        self._casualty_at = 0.0
        self._casualty_shown = self._restartable = self._concluded = False
        self._stall_before_casualty: Finding | None = None
        # A cause that is known without a casualty: a lost node, or a stall that the ranks were ended for.
        self._known_cause: Finding | None = None
        self._doomed_at: float | None = None

    def hear(self, message: Message) -> None:
        sender, kind, body = message
        now = time.monotonic()
        if kind == messages.PULSE:
            self._on_pulse(sender, records.decode(Pulse, body), now)
        elif kind == messages.SIGHTING:
            self._surveyor.hear(sender, records.decode(Sighting, body))
        elif kind == messages.CASUALTY:
            self._on_casualty(sender, records.decode(Casualty, body), now)
        elif kind == messages.RESTARTED and not self._doomed_at:
            self._show_failure("restarting after a failure")
            self._casualties, self._known_cause = [], None
        elif kind == messages.BLIND_SPOT:
            self._on_blind_spot(records.decode(str, body))
        elif kind == messages.ENDED:
            self._surveyor.ended.add(sender)
        elif kind == LEFT:
            self._on_left(sender, now)

    def deliberate(self) -> None:
        """Called many times a second."""
        surveyor, now = self._surveyor, time.monotonic()
        # A node that leaves an elastic job concludes for itself.
        in_charge = self._cluster.leads or surveyor.is_lost(0) or (self._elastic and self._doomed_at)
        if self._concluded or not in_charge:
            return
        surveyor.develop(now)
        if self._doomed_at:
            self._weigh_failure(now, self._doomed_at)
        elif self._all_ended():
            self._weigh_success(now)
        else:
            self._keep_looking(now)
            self._weigh_stall(now)

    def _on_pulse(self, node: int, pulse: Pulse, now: float) -> None:
        self._pulses[node] = pulse
        if pulse.code:
            self._movement_at = now
        if pulse.collectives:
            self._progress_at = now
            if self._looked_early:
                # The job has long operations, and must not pay for a look at each.
                self._early_look, self._looked_early = 2 * self._early_look, False

    def _on_casualty(self, sender: int, casualty: Casualty, now: float) -> None:
        if not self._casualties:
            stall = self._stall()
            self._stall_before_casualty = (
                stall.finding if stall and stall.kind is not HangKind.STANDSTILL else None
            )
            self._casualty_at, self._casualty_shown = now, False
        self._casualties.append(casualty)
        self._restartable = casualty.restartable or self._elastic
        # An elastic job outlives any rank, and any node but the one that holds the store.
        node_ends = casualty.rank is None and sender in (0, self._cluster.index)
        if casualty.fatal and (node_ends or not self._elastic):
            self._doomed_at = self._doomed_at or now

    def _on_blind_spot(self, text: str) -> None:
        known = self._surveyor.blind_spots
        if text not in known and len(known) < _MOST_WARNINGS:
            known.append(text)
            if self._cluster.leads:
                self._send(messages.NOTE, text)

    def _on_left(self, node: int, now: float) -> None:
        self._surveyor.left.add(node)
        self._pulses.pop(node, None)
        if self._elastic and node != 0:
            self._send(messages.NOTE, f"{self._cluster.nodes[node].hostname} has left the job")
        elif not self._doomed_at and node not in self._surveyor.ended:
            what = "is gone: rankup was killed there, or the host restarted."
            self._known_cause, self._doomed_at = self._cluster.blame("job-killed", [node], what), now

    def _weigh_failure(self, now: float, doomed_at: float) -> None:
        surveyor, waited = self._surveyor, now - doomed_at
        if surveyor.asked_at < (self._casualty_at or doomed_at):
            surveyor.ask(now)
        first, passed_on = blame.first_failure(self._casualties), int(signal.SIGTERM)
        if first and first.how == "signalled":
            ready, passed_on = not surveyor.busy or waited > _FELLOWS, -first.status
        elif first or self._known_cause:
            ready = waited > (_BEHIND_AN_ECHO if surveyor.busy else _FELLOWS)
        elif waited < _ON_ITS_WAY_OUT and any(
            each.state == "exiting" for each in surveyor.picture.job.ranks.values()
        ):
            ready = False
            if now - surveyor.asked_at > _FELLOWS:
                surveyor.ask(now)
        else:
            ready = not surveyor.busy and (self._all_ended() or waited > _BEHIND_AN_ECHO)
        if ready:
            self._conclude(*self._root_cause(), passed_on)

    def _weigh_success(self, now: float) -> None:
        if self._surveyor.asked_at < self._progress_at:
            self._surveyor.ask(now)
        elif not self._surveyor.busy:
            self._show_failure("the job ended well, after a failure")
            self._conclude(None, 0)

    def _keep_looking(self, now: float) -> None:
        """Survey a job that stands still, less often the longer it does."""
        surveyor, stall, still_for = self._surveyor, self._stall(), now - self._progress_at
        since_asked, longest_wait = now - surveyor.asked_at, self._longest_wait()
        if self._casualties and surveyor.asked_at < self._casualty_at:
            surveyor.ask(now)
        elif still_for >= self._threshold():
            undecided = not stall or stall.fatal or self._at_first_sight(still_for)
            if since_asked > (0.5 if undecided else min(max(still_for / 10, 1.0), 10.0)):
                surveyor.ask(now)
        elif longest_wait >= max(self._patience.first_look, 2 * still_for):
            # Some ranks wait while others go on. Once that has been said, it is worth few more looks.
            undecided = self._at_first_sight(longest_wait) or bool(stall and stall.fatal)
            if since_asked > (0.5 if undecided else longest_wait / 4):
                surveyor.ask(now, min_wait=self._patience.first_look / 2)
        elif (
            still_for >= self._early_look
            and since_asked > (0.5 if stall and not surveyor.picture.unmoved else still_for / 2)
            and self._all_pending()
        ):
            self._looked_early = True
            surveyor.ask(now)
        if self._casualties and now - self._casualty_at > _UNANSWERED_FAILURE:
            self._show_failure("the job goes on after a failure")

    def _weigh_stall(self, now: float) -> None:
        stall, kill_after = self._stall(), self._patience.kill_after
        if stall is None:
            return
        picture = self._surveyor.picture
        if picture.min_wait:
            still_for, heading = self._longest_wait(), "no progress in part of the job"
        elif stall.kind is HangKind.STANDSTILL:
            still_for, heading = now - max(self._movement_at, self._progress_at), "no progress"
        else:
            still_for, heading = now - self._progress_at, "no progress"
        doomed = stall.fatal and picture.unmoved and not (self._casualties and self._restartable)
        # Ranks may rightly wait for hours for others that work, so only a whole job's standstill counts.
        overdue = kill_after is not None and still_for >= kill_after and not picture.min_wait
        # A place is noted only once, so it is worth a second look: a busy rank may have missed the first.
        first_sight = (stall.fatal or not picture.unmoved) and (
            picture.min_wait or self._at_first_sight(still_for)
        )
        due = still_for >= self._patience.first_look or stall.kind is HangKind.MISMATCH
        if doomed or overdue:
            self._end_stall(stall, now)
        elif due and not first_sight and (stall.kind, stall.finding.cause, stall.place) not in self._noted:
            self._noted.add((stall.kind, stall.finding.cause, stall.place))
            self._warn(stall.finding)
            self._send(messages.NOTE, f"{heading} for {still_for:.0f} s. {stall.finding.summary}")

    def _end_stall(self, stall: Hang, now: float) -> None:
        if not any(map(blame.is_failure, self._casualties)) and stall.finding.cause != "peer-exited":
            self._known_cause = stall.finding
        restartable = any(snapshot.restartable for snapshot in self._surveyor.picture.job.ranks.values())
        if restartable and not self._surveyor.silent_nodes():
            self._progress_at, self._pulses = now, {}
            self._send(messages.RECYCLE, None)
        else:
            self._conclude(*(self._root_cause() if self._casualties else (stall.finding, 1)))

    def _stall(self) -> Hang | None:
        """The last picture's hang, if the job has really stood still for long enough to show one."""
        picture = self._surveyor.picture
        hang, still_for = picture.hang, picture.taken_at - self._progress_at
        if hang is None:
            return None
        if picture.min_wait:
            lasts = self._longest_wait() >= self._patience.first_look
            return hang if lasts and hang.kind is not HangKind.STANDSTILL else None
        on_record = hang.kind is HangKind.MISMATCH and still_for >= self._early_look
        return hang if on_record or still_for >= self._threshold() else None

    def _longest_wait(self) -> float:
        return max((pulse.longest_wait for pulse in self._pulses.values()), default=0.0)

    def _all_pending(self) -> bool:
        return bool(self._pulses) and all(pulse.all_pending for pulse in self._pulses.values())

    def _threshold(self) -> float:
        after_a_death = self._casualties and not self._restartable
        return min(self._patience.first_look, _STALL_AFTER_A_DEATH if after_a_death else float("inf"))

    def _at_first_sight(self, still_for: float) -> bool:
        return still_for < self._threshold() + _SECOND_LOOK

    def _all_ended(self) -> bool:
        return self._surveyor.ended.issuperset(set(self._surveyor.nodes) - self._surveyor.left)

    def _root_cause(self) -> tuple[Finding, int]:
        if self._known_cause:
            return self._known_cause, 1
        return blame.blame(self._casualties, self._surveyor.picture.job, self._stall_before_casualty)

    def _show_failure(self, heading: str) -> None:
        """A failure that does not end the job is still shown, since its traceback was held back."""
        if self._casualty_shown or not (self._cluster.leads and any(map(blame.is_failure, self._casualties))):
            return
        self._casualty_shown = True
        finding = self._root_cause()[0]
        self._warn(finding)
        self._send(messages.NOTE, f"{heading}. {finding.summary}\n{finding.traceback}".rstrip())

    def _send(self, kind: str, body: Any) -> None:
        self._cluster.send(kind, body, to=self._surveyor.nodes)

    def _warn(self, finding: Finding) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(finding)

    def _conclude(self, finding: Finding | None, status: int, passed_on: int = signal.SIGTERM) -> None:
        self._concluded = True
        snapshots, blind_spots = self._surveyor.picture.job.ranks.values(), self._surveyor.blind_spots
        same = (finding.cause, finding.ranks) if finding else None
        report = Report(
            "run",
            "failed" if finding else "ok",
            findings=(finding,) if finding else (),
            warnings=tuple(each for each in self._warnings if (each.cause, each.ranks) != same),
            facts={"blind spots": " ".join(blind_spots)} if blind_spots else {},
            hosts=tuple(map(Host, dict.fromkeys(node.hostname for node in self._cluster.nodes))),
            ranks=tuple(map(progress, snapshots)),
            stacks=group_stacks(snapshots) if finding else (),
        )
        self._send(messages.VERDICT, Verdict(report, status, int(passed_on)))
