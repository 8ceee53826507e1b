"""Hang detection in a running attempt: when to take snapshots, and what a hang calls for."""

from __future__ import annotations

import math
from dataclasses import replace

from rankup.coordinator import contact
from rankup.diagnose.hangs import find_hang
from rankup.diagnose.waits import WaitGraph
from rankup.diagnose.wording import who_waits
from rankup.job import fold
from rankup.job.attempts import HangCheck, Stall
from rankup.job.events import Diagnosed, Resumed, Stalled, TakeSnapshots
from rankup.job.hang import Hang, HangKind
from rankup.job.state import JobState

_ANSWER_TIME = 8.0
# After a rank's death, this much standing still is a stall.
_STALL_AFTER_A_DEATH = 2.0
# How long a note on a stall may wait for two rounds that agree, and the pause between those.
_SECOND_LOOK, _SOON = 3.0, 0.5


def ask(state: JobState, min_wait: float = 0.0, early: bool = False) -> TakeSnapshots | None:
    """None while a round is open."""
    return None if is_asking(state) else TakeSnapshots(state.attempt.round.number + 1, min_wait, early)


def is_asking(state: JobState) -> bool:
    return state.attempt.round.answers is not None


def diagnose(state: JobState, now: float) -> Diagnosed | None:
    """Closes the open round, once every node that can answer has."""
    attempt, asked = state.attempt, state.attempt.round
    if asked.answers is None:
        return None
    owing = any(
        node not in asked.answers and not contact.is_unheard(state, node, now) for node in state.watched
    )
    if owing and now - asked.asked_at < _ANSWER_TIME:
        return None
    seen = fold.answered(state)
    # A judgement on part of the ranks would blame the rest.
    hang = None if owing else _find(state, seen, now)
    if hang is None:
        return Diagnosed(HangCheck(None, asked.min_wait))
    still_for = asked.asked_at - attempt.progress_at
    if asked.min_wait:
        stands = hang.kind is not HangKind.STANDSTILL
    else:
        on_record = hang.kind is HangKind.MISMATCH and still_for >= attempt.early_look
        stands = on_record or still_for >= _threshold(state)
    before = _standing(attempt.check.hang, state, attempt.check.min_wait)
    return Diagnosed(HangCheck(hang, asked.min_wait, stands, _standing(hang, seen, asked.min_wait) == before))


def look(state: JobState, now: float) -> TakeSnapshots | None:
    """Take snapshots of a job that stands still, less often the longer it does."""
    attempt, hang, first_look = state.attempt, state.hang, state.settings.first_look
    still_for, since_asked = now - attempt.progress_at, now - attempt.round.asked_at
    if attempt.failures and attempt.round.asked_at < attempt.failed_at:
        return ask(state)
    if still_for >= _threshold(state):
        undecided = not hang or hang.fatal or _at_first_sight(state, still_for)
        return ask(state) if since_asked > (_SOON if undecided else min(max(still_for / 10, 1), 10)) else None
    if (longest_wait := attempt.longest_wait) >= max(first_look, 2 * still_for):
        # Some ranks wait while others go on. Once that has been said, it is worth few more looks.
        undecided = _at_first_sight(state, longest_wait) or bool(hang and hang.fatal)
        return (
            ask(state, first_look / 2) if since_asked > (_SOON if undecided else longest_wait / 4) else None
        )
    pause = _SOON if hang and not attempt.check.unmoved else still_for / 2
    if still_for >= attempt.early_look and since_asked > pause and _all_pending(state):
        return ask(state, early=True)
    return None


def must_end(state: JobState, now: float) -> Hang | None:
    """The hang that ends the attempt, if there is one: it is proven, or has outlasted --kill-after."""
    attempt, hang, kill_after = state.attempt, state.hang, state.settings.kill_after
    if hang is None:
        return None
    proven = hang.fatal and attempt.check.unmoved and not attempt.launcher_restarts
    # Ranks may rightly wait for hours for others that work, so only a whole job's standstill counts.
    overdue = (
        kill_after is not None and _still_for(state, hang, now) >= kill_after and not attempt.check.min_wait
    )
    return hang if proven or overdue else None


def announce(state: JobState, now: float) -> Stalled | Resumed | None:
    attempt, hang = state.attempt, state.hang
    if attempt.stall and _is_over(state, attempt.stall):
        return Resumed()
    if hang is None:
        return None
    check, still_for = attempt.check, _still_for(state, hang, now)
    # A place is noted only once, so it is worth a second look: a busy rank may have missed the first.
    first_sight = (hang.fatal or not check.unmoved) and (check.min_wait or _at_first_sight(state, still_for))
    if first_sight or not (still_for >= state.settings.first_look or hang.kind is HangKind.MISMATCH):
        return None
    key = f"{hang.kind.value} {hang.finding.cause} {hang.place}"
    stall = Stall(hang, now - still_for, now, partial=bool(check.min_wait))
    if key in state.said:
        return None if attempt.stall else Stalled(stall, key)
    heading = "no progress in part of the job" if stall.partial else "no progress"
    return Stalled(stall, key, f"{heading} for {still_for:.0f} s. {hang.finding.summary}")


def _is_over(state: JobState, stall: Stall) -> bool:
    attempt = state.attempt
    if stall.partial:
        return attempt.longest_wait < state.settings.first_look
    code_counts = stall.hang.kind is HangKind.STANDSTILL
    return max(attempt.progress_at, attempt.movement_at if code_counts else 0.0) > stall.announced_at


def _find(state: JobState, seen: JobState, now: float) -> Hang | None:
    try:
        return _lost_contact(state, seen, now) or find_hang(seen, state.attempt.round.min_wait)
    except Exception:  # a fault in the analysis must not cost the restarts too
        return None


def _lost_contact(state: JobState, seen: JobState, now: float) -> Hang | None:
    if not (silent := contact.silent(state, now)):
        return None
    finding, graph = contact.why_silent(state, silent), WaitGraph(seen)
    if waiting := who_waits(graph, graph.pending):
        finding = replace(finding, summary=f"{finding.summary}\nMeanwhile {waiting}.")
    return Hang(HangKind.TRANSPORT, finding, place=f"lost {silent}")


def _standing(hang: Hang | None, seen: JobState, min_wait: float) -> object:
    calls = {
        rank: (each.pending, each.frames)
        for rank, each in seen.ranks.items()
        if each.pending and (each.waited or 0) >= min_wait
    }
    return hang and (hang.kind, hang.finding.ranks, hang.place, hang.fatal, calls)


def _still_for(state: JobState, hang: Hang, now: float) -> float:
    attempt = state.attempt
    if attempt.check.min_wait:
        return attempt.longest_wait
    if hang.kind is HangKind.STANDSTILL:
        return now - max(attempt.movement_at, attempt.progress_at)
    return now - attempt.progress_at


def _all_pending(state: JobState) -> bool:
    waits = state.attempt.waits.values()
    return bool(waits) and all(each.all_pending for each in waits)


def _threshold(state: JobState) -> float:
    after_a_death = state.attempt.failures and not state.attempt.launcher_restarts
    return min(state.settings.first_look, _STALL_AFTER_A_DEATH if after_a_death else math.inf)


def _at_first_sight(state: JobState, still_for: float) -> bool:
    return still_for < _threshold(state) + _SECOND_LOOK
