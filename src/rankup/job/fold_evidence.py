"""The part of `fold` that keeps the rounds of snapshots, and what has been diagnosed from them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from rankup.job import events, fold_worlds
from rankup.job.attempts import AttemptRecord, HangCheck, SnapshotRound
from rankup.job.hang import HangKind
from rankup.job.snapshots import RankSnapshot
from rankup.job.state import JobState


def note_progress(attempt: AttemptRecord, at: float) -> None:
    attempt.progress_at = at
    if attempt.check.stands and not attempt.check.min_wait:
        attempt.check = replace(attempt.check, stands=False)
    if attempt.asked_early:
        # The job has long operations, and must not pay for snapshots at each.
        attempt.early_after, attempt.asked_early = 2 * attempt.early_after, False


def open_round(attempt: AttemptRecord, order: events.TakeSnapshots, at: float) -> None:
    if order.ras and not attempt.round.asked_ras:
        # Stacks that stand still prove nothing until RAS has been heard.
        attempt.check = replace(attempt.check, stands=False)
    attempt.round = SnapshotRound(order.round, at, order.min_wait, order.ras, answers={})
    attempt.asked_early |= order.early


def on_snapshots(attempt: AttemptRecord, node: int, answer: events.Snapshots, at: float) -> None:
    asked = attempt.round
    attempt.symptoms[node] = answer.symptoms
    # However late it comes, since RAS tells of each growth once.
    if answer.ras and answer.ras.moved:
        note_progress(attempt, at)
    if asked.answers is not None and answer.round == asked.number:
        asked.answers[node], asked.ras = answer.ranks, asked.ras or answer.ras
        asked.nccl_logs += answer.nccl_logs


def close_round(state: JobState, action: events.CloseRound, at: float) -> None:
    attempt, asked = state.attempt, state.attempt.round
    seen = list(_answered(asked))
    fold_worlds.on_snapshots(state, seen)
    state.used_nccl = state.used_nccl or any(call.on_gpu for rank in seen for call in rank.collectives)
    left = [each for world in state.busy_worlds.values() for each in _until_timeouts(world.ranks.values())]
    attempt.times_out_at = asked.asked_at + min(left) if left else None
    asked.answers, attempt.unanswered = None, action.missing
    if action.missing:
        _without_diagnosis(attempt)
    else:
        asked.diagnosing_since = at


def on_diagnosis(state: JobState, found: events.HangDiagnosed | events.FailuresDiagnosed) -> None:
    attempt = state.attempt
    if isinstance(found, events.FailuresDiagnosed):
        if (asked := attempt.diagnosis).under_way and found.number == asked.number:
            asked.under_way, asked.root_cause = False, found.root_cause or asked.root_cause
    elif attempt.round.diagnosing_since is not None and found.round == attempt.round.number:
        attempt.round.diagnosing_since = None
        if found.raised:
            _without_diagnosis(attempt)
        else:
            attempt.check = _check(state, found)


def _check(state: JobState, found: events.HangDiagnosed) -> HangCheck:
    attempt, asked, hang = state.attempt, state.attempt.round, found.hang
    if hang is None:
        return HangCheck(None, asked.min_wait)
    still_for = asked.asked_at - attempt.progress_at
    if asked.min_wait:
        stands = hang.kind is not HangKind.STANDSTILL
    else:
        on_record = hang.kind is HangKind.MISMATCH and still_for >= attempt.early_after
        stands = on_record or still_for >= state.stall_after
    unmoved = found.fingerprint == attempt.check.fingerprint
    return HangCheck(hang, asked.min_wait, stands, found.fingerprint, unmoved)


def _until_timeouts(ranks: Collection[RankSnapshot]) -> list[float]:
    """torch lets a rank wait for ever for the others to connect, so that counts only if none is at work."""
    all_wait = all(each.pending for each in ranks)
    return [
        each.timeout_in
        for each in ranks
        if each.timeout_in is not None
        and (all_wait or all(call.state != "connecting" for call in each.pending))
    ]


def _without_diagnosis(attempt: AttemptRecord) -> None:
    """The last one holds until the job moves, but is no longer confirmed."""
    attempt.check = replace(attempt.check, fingerprint=0, unmoved=False)


def _answered(asked: SnapshotRound) -> Iterator[RankSnapshot]:
    """With RAS's counts, for the ranks whose calls of NCCL torch has not recorded."""
    counted = {(each.world, each.rank): each for each in asked.ras.ranks} if asked.ras else {}
    for ranks in (asked.answers or {}).values():
        for each in ranks:
            if (counts := counted.get((each.world, each.rank))) and each.calls_nccl_past_torch:
                collectives, groups = each.collectives + counts.collectives, {**counts.groups, **each.groups}
                yield replace(each, collectives=collectives, groups=groups)
            else:
                yield each
