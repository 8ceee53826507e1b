"""When a running attempt is over, and why."""

from __future__ import annotations

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.coordinator import contact, recovery, reports, stalls
from rankup.job.events import Action, DiagnoseFailures, Finish, KillRanks, ShowFailure
from rankup.job.failures import exit_status
from rankup.job.hang import Hang
from rankup.job.nodes import Contact, NodeState
from rankup.job.state import EndingSignal, JobState
from rankup.report import Finding

# How long to wait after a failure: for ranks with the same exception, for the failure behind an echo, and
# for a rank that is on its way out with a status yet to tell.
_SAME_EXCEPTION, _BEHIND_AN_ECHO, _ON_ITS_WAY_OUT = 0.2, 1.5, 10.0
# An attempt fails for this long at most, whatever evidence or diagnosis is still to come.
FAILING_TIME = 15.0
# A signal waits this long at most to learn whether the job had failed before it.
_SIGNAL_TIME = 2.0
# A failure that the launcher neither ends the job for nor restarts it for is shown after this long.
_UNANSWERED_FAILURE = 10.0


def while_failing(state: JobState, now: float) -> Action | None:
    """Gather the evidence, have it diagnosed, and then end the attempt."""
    attempt, waited = state.attempt, now - state.phase_since
    failed_at = attempt.failed_at if attempt.failures else state.phase_since
    if attempt.round.asked_at < failed_at and (order := stalls.ask(state)):
        return order
    if state.signal and not _failed_before(state, state.signal):
        may_have_failed = state.signal.failures_before and not _is_diagnosed(state)
        if may_have_failed and now - state.signal.at < _SIGNAL_TIME:
            return diagnose_failures(state)
        is_early = stalls.is_asking(state) and waited <= _SAME_EXCEPTION
        return None if is_early else reports.finish_on_signal(state, now, state.signal)
    if waited >= FAILING_TIME or _knows_enough(state, now):
        return _fail(state, now, *_root_cause(state, now))
    if order_to_diagnose := diagnose_failures(state):
        return order_to_diagnose
    ask_again = _awaits_a_status(state, now) and now - attempt.round.asked_at > _SAME_EXCEPTION
    return stalls.ask(state) if ask_again else None


def diagnose_failures(state: JobState) -> DiagnoseFailures | None:
    """Whenever there is more to go by, but one at a time."""
    asked = state.attempt.diagnosis
    return None if asked.under_way or _is_diagnosed(state) else DiagnoseFailures(asked.number + 1)


def after_success(state: JobState, now: float) -> Action | None:
    if stalls.is_asking(state) or state.attempt.round.asked_at < state.attempt.progress_at:
        return stalls.ask(state)
    if _has_a_failure_to_show(state):
        return _show_failure(state, now, "the job ended well, after a failure")
    return Finish(reports.of_job(state, now, None), 0)


def after_hang(state: JobState, now: float, hang: Hang) -> Action | None:
    attempt = state.attempt
    explained = any(each.is_own for each in attempt.failures) or hang.finding.cause == CauseId.PEER_EXITED
    ranks = state.of_world(hang.world).ranks.values()
    if any(each.restartable for each in ranks) and not contact.silent(state, now):
        by_ray = next((each.world for each in ranks if each.owner == "ray"), "")
        note = "killing the ranks that have stalled. Ray decides whether they start again." if by_ray else ""
        return KillRanks(None if explained else hang.finding, by_ray, note)
    if attempt.failures and explained:
        return _fail(state, now, *_root_cause(state, now))
    return _fail(state, now, hang.finding, 1)


def all_ended(state: JobState, now: float) -> bool:
    """A node whose own ranks have finished waits for one out of reach only if that may be holding its own."""

    def has_ended(node: int) -> bool:
        known = state.nodes[node]
        may_hold = state.settings.restarts and known.contact is Contact.SILENT and not known.is_done
        if may_hold and known.unheard_for(now) < state.settings.outage_limit:
            return False
        return known.state is NodeState.EXITED or contact.is_out_of_reach(state, node, now)

    return state.nodes[state.here].state is NodeState.EXITED and all(map(has_ended, state.watched))


def is_left_to_silent_nodes(state: JobState, now: float) -> bool:
    """All ranks that are heard of have finished, so nothing shows a stall."""
    silent = contact.silent(state, now)
    return bool(silent) and all(state.nodes[node].is_done for node in state.watched if node not in silent)


def unanswered_failure(state: JobState, now: float) -> ShowFailure | None:
    if not _has_a_failure_to_show(state):
        return None
    if state.attempt.launcher_restarted:
        return _show_failure(state, now, "restarting after a failure")
    if now - state.attempt.failed_at > _UNANSWERED_FAILURE:
        return _show_failure(state, now, "the job goes on after a failure")
    return None


def _failed_before(state: JobState, caught: EndingSignal) -> bool:
    found = state.attempt.diagnosis.root_cause
    return found is not None and found.first is not None and found.first < caught.failures_before


def _is_diagnosed(state: JobState) -> bool:
    """Whether a diagnosis has had all the evidence on the failures. It may have raised."""
    attempt, asked = state.attempt, state.attempt.diagnosis
    return not attempt.failures or (not asked.under_way and asked.evidence == attempt.evidence)


def _knows_enough(state: JobState, now: float) -> bool:
    attempt, asked, asking = state.attempt, state.attempt.diagnosis, stalls.is_asking(state)
    # While echoes keep coming no diagnosis has them all, and none of them could change its result.
    is_late_enough = not asked.under_way and asked.asked_at - state.phase_since > _BEHIND_AN_ECHO
    if not (attempt.known_cause or _is_diagnosed(state) or (attempt.first_failure and is_late_enough)):
        return False
    if attempt.first_failure or attempt.known_cause or _killed_nodes(state):
        # A launcher that has reaped a rank before rankup could read its status is about to tell it.
        lacks_status = attempt.first_failure is not None and attempt.first_failure.how == "vanished"
        return now - state.phase_since > (_BEHIND_AN_ECHO if asking or lacks_status else _SAME_EXCEPTION)
    if asking or _awaits_a_status(state, now):
        return False
    return all_ended(state, now) or now - max(attempt.last_failed_at, state.phase_since) > _BEHIND_AN_ECHO


def _awaits_a_status(state: JobState, now: float) -> bool:
    """Only echoes have come so far, and a rank is on its way out."""
    attempt = state.attempt
    if attempt.first_failure or attempt.known_cause or now - state.phase_since >= _ON_ITS_WAY_OUT:
        return False
    return not _killed_nodes(state) and any(each.state == "exiting" for each in state.ranks.values())


def _killed_nodes(state: JobState) -> list[int]:
    """The job fails with nothing but echoes, so a node that has hung up was killed with its ranks."""
    if state.attempt.first_failure:
        return []
    return [
        node
        for node in contact.troubled(state)
        if not state.nodes[node].is_done and state.nodes[node].contact is not Contact.SILENT
    ]


def _root_cause(state: JobState, now: float) -> tuple[Finding, int]:
    attempt = state.attempt
    if attempt.known_cause:
        return attempt.known_cause, 1
    if killed := _killed_nodes(state):
        return contact.why_lost(state, killed), 1
    silent = contact.silent(state, now) if state.is_node_0 or contact.node_0_is_lost(state, now) else []
    if silent and not attempt.first_failure:
        return contact.why_silent(state, silent), 1
    found = attempt.diagnosis.root_cause
    return (found.finding, found.status) if found else _undiagnosed(state)


def _undiagnosed(state: JobState) -> tuple[Finding, int]:
    """The failure that was reported first. It may be an echo, so it blames nobody."""
    failures = state.attempt.failures
    first = next((each for each in failures if each.is_own), failures[0])
    who = "The launcher" if first.rank is None else f"Rank {first.rank}"
    summary = f"{who} on {first.host} was the first to fail. rankup's diagnosis has failed or is overdue."
    remedies = advise(CauseId.INSUFFICIENT_EVIDENCE, Facts(under_rankup=True))
    finding = Finding(
        CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, remedies=remedies, traceback=first.traceback
    )
    return finding, exit_status(first.status)


def _fail(state: JobState, now: float, finding: Finding, status: int) -> Action | None:
    if state.is_node_0:
        return recovery.after_failure(state, now, finding, status)
    if state.node_0_withdrew or state.signal or not state.settings.restarts:
        return Finish(reports.of_job(state, now, finding), status)
    if contact.node_0_is_lost(state, now):
        return recovery.without_node_0(state, now, finding, status)
    return None  # Node 0 may yet come back, and restart the job.


def _has_a_failure_to_show(state: JobState) -> bool:
    attempt = state.attempt
    return state.is_node_0 and not attempt.failure_shown and any(each.is_own for each in attempt.failures)


def _show_failure(state: JobState, now: float, heading: str) -> ShowFailure | None:
    if not _is_diagnosed(state) and now - state.attempt.diagnosis.asked_at < stalls.DIAGNOSIS_TIME:
        return None
    finding = _root_cause(state, now)[0]
    return ShowFailure(finding, f"{heading}. {finding.summary}\n{finding.traceback}".rstrip())
