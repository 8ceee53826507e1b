"""Hang detection in a running attempt: when to take snapshots, and what a hang calls for."""

from __future__ import annotations

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.coordinator import contact
from rankup.job.attempts import Stall
from rankup.job.events import CloseRound, Resumed, Stalled, TakeSnapshots
from rankup.job.hang import Hang, HangKind
from rankup.job.nodes import NodeState
from rankup.job.state import JobState
from rankup.report import Finding

_ANSWER_TIME = 8.0
# A stall that has no diagnosis after this long is announced and ended without one.
DIAGNOSIS_TIME = 10.0
# How long a note on a stall may wait for two rounds that agree, and the pause between those.
_SECOND_ROUND, _SOON = 3.0, 0.5
# Once an operation has timed out, torch's own watchdog has this long to say so, and to write its dump.
_WATCHDOG_TIME = 5.0


def ask(state: JobState, min_wait: float = 0.0, early: bool = False) -> TakeSnapshots | None:
    """None while a round is open."""
    if is_asking(state):
        return None
    attempt, ras = state.attempt, _calls_for_ras(state) and not state.attempt.failures
    in_trouble = bool(attempt.failures) or ras or attempt.longest_wait >= state.stall_after / 2
    return TakeSnapshots(attempt.round.number + 1, min_wait, early, nccl_logs=in_trouble, ras=ras)


def is_asking(state: JobState) -> bool:
    return state.attempt.round.answers is not None


def close_round(state: JobState, now: float) -> CloseRound | None:
    """Once every node that can answer has, or the time is up."""
    asked = state.attempt.round
    if asked.answers is None:
        return None
    missing = tuple(
        node
        for node in state.watched
        if node not in asked.answers and not contact.is_unheard(state, node, now)
    )
    return None if missing and now - asked.asked_at < _ANSWER_TIME else CloseRound(missing)


def take_snapshots(state: JobState, now: float) -> TakeSnapshots | None:
    """Of a job that stands still, less often the longer it does."""
    attempt, hang, patience = state.attempt, state.hang, state.settings.patience
    still_for, since_asked = now - attempt.progress_at, now - attempt.round.asked_at
    if attempt.failures and attempt.round.asked_at < attempt.failed_at:
        return ask(state)
    if (since := attempt.round.diagnosing_since) is not None and now - since < DIAGNOSIS_TIME:
        return None
    if still_for >= state.stall_after:
        undecided = not hang or hang.fatal or _is_new(state, still_for) or _has_timed_out(state, now)
        if undecided or (_calls_for_ras(state) and not attempt.round.asked_ras and not attempt.failures):
            return ask(state) if since_asked > _SOON else None
        return ask(state) if since_asked > min(max(still_for / 10, 1), 10) else None
    if (longest_wait := attempt.longest_wait) >= max(patience, 2 * still_for):
        # Some ranks wait while others go on. Once that has been said, it is worth few more snapshots.
        undecided = _is_new(state, longest_wait) or bool(hang and hang.fatal) or _has_timed_out(state, now)
        return ask(state, patience / 2) if since_asked > (_SOON if undecided else longest_wait / 4) else None
    pause = _SOON if hang and not attempt.check.unmoved else still_for / 2
    if still_for >= attempt.early_after and since_asked > pause and _all_pending(state):
        return ask(state, early=True)
    return None


def must_end(state: JobState, now: float) -> Hang | None:
    """The hang that ends the attempt, if there is one: it is proven, or has outlasted the user's limit."""
    attempt, hang, kill_after = state.attempt, state.hang, state.settings.kill_after
    if hang and hang.fatal and attempt.check.unmoved and not attempt.launcher_restarts:
        return hang
    # That takes a snapshot from after the timeout. It counts even while other groups get on.
    if not is_asking(state) and _has_timed_out(state, attempt.round.asked_at):
        timed_out = hang or _undiagnosed(state, now)
        if timed_out and attempt.longest_wait >= (kill_after or 0.0):
            return timed_out
    if kill_after is None:
        return None
    # Ranks may rightly wait for hours for others that work, so only a whole job's standstill counts.
    if not hang or attempt.check.min_wait:
        hang = _undiagnosed(state, now)
    return hang if hang and _still_for(state, hang, now) >= kill_after else None


def announce(state: JobState, now: float) -> Stalled | Resumed | None:
    attempt, check, hang = state.attempt, state.attempt.check, state.hang
    if (after := state.settings.announce_after) is None:
        return None
    if attempt.stall and _is_over(state, attempt.stall, now):
        return Resumed()
    if hang is None:
        hang = None if attempt.stall else _undiagnosed(state, now)
        still_for = _still_for(state, hang, now) if hang else 0.0
        return _stalled(state, now, hang, still_for, partial=False) if hang and still_for >= after else None
    still_for = attempt.longest_wait if check.min_wait else _still_for(state, hang, now)
    # A place is noted only once, so it is worth a second round: a busy rank may have missed the first.
    unconfirmed = (hang.fatal or not check.unmoved) and (check.min_wait or _is_new(state, still_for))
    if unconfirmed or not (still_for >= after or hang.kind is HangKind.MISMATCH):
        return None
    return _stalled(state, now, hang, still_for, partial=bool(check.min_wait))


def _stalled(state: JobState, now: float, hang: Hang, still_for: float, partial: bool) -> Stalled | None:
    key = f"{hang.kind.value} {hang.finding.cause} {hang.place}"
    stall = Stall(hang, now - still_for, now, partial)
    if key in state.said:
        return None if state.attempt.stall else Stalled(stall, key)
    heading = "no progress in part of the job" if partial else "no progress"
    return Stalled(stall, key, f"{heading} for {still_for:.0f} s. {hang.finding.summary}")


def _is_over(state: JobState, stall: Stall, now: float) -> bool:
    if stall.partial:
        return state.attempt.longest_wait < state.settings.patience
    moved = state.attempt.progress_at > stall.announced_at
    return moved or _still_for(state, stall.hang, now) < min(now - stall.announced_at, state.stall_after)


def _undiagnosed(state: JobState, now: float) -> Hang | None:
    """A standstill that heartbeats alone show, once its diagnosis is overdue."""
    attempt = state.attempt
    since = attempt.progress_at if attempt.longest_wait else max(attempt.progress_at, attempt.movement_at)
    if now - since < state.settings.patience + DIAGNOSIS_TIME:
        return None
    if not any(state.nodes[node].state is NodeState.RUNNING for node in state.watched):
        return None
    if attempt.unanswered:
        why = f"no snapshot has come from {contact.names(state, attempt.unanswered)}"
    else:
        why = "rankup's diagnosis has failed or is overdue"
    what = "Ranks wait for others" if attempt.longest_wait else "The ranks stand still"
    remedies = advise(CauseId.INSUFFICIENT_EVIDENCE, Facts(variant="hang", under_rankup=True))
    summary = f"{what}, but {why}, so nobody can be named."
    finding = Finding(CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, remedies=remedies)
    return Hang(HangKind.CANNOT_TELL if attempt.longest_wait else HangKind.STANDSTILL, finding)


def _still_for(state: JobState, hang: Hang, now: float) -> float:
    """For how long the whole job has stood still."""
    attempt = state.attempt
    since_progress, since_movement = now - attempt.progress_at, now - attempt.movement_at
    if hang.kind is HangKind.STANDSTILL:
        return min(since_progress, since_movement)
    if attempt.has_trained or attempt.longest_wait:
        return since_progress
    # No record would show this job's progress, and a snapshot often finds a healthy rank in a call.
    return min(since_progress, max(since_movement, attempt.longest_still))


def _has_timed_out(state: JobState, at: float) -> bool:
    """Whether an operation that the last snapshots showed is past its timeout by then, if it still waits."""
    due = state.attempt.times_out_at
    return state.settings.obeys_timeouts and due is not None and at >= due + _WATCHDOG_TIME


def _calls_for_ras(state: JobState) -> bool:
    """A stall is suspected in a job without process groups once some rank's stack has stood for a while."""
    return state.attempt.longest_still >= state.stall_after / 2


def _all_pending(state: JobState) -> bool:
    waits = [each for each in state.attempt.all_waits if each.world not in state.attempt.idle]
    return bool(waits) and all(each.all_pending for each in waits)


def _is_new(state: JobState, still_for: float) -> bool:
    return still_for < state.stall_after + _SECOND_ROUND
