"""When a running attempt is over, and why."""

from __future__ import annotations

from rankup.coordinator import contact, failures, recovery, reports, stalls
from rankup.job.events import Action, Doom, Finish, KillRanks, ShowFailure
from rankup.job.hang import Hang
from rankup.job.nodes import NODE_0, Contact
from rankup.job.state import JobState
from rankup.report import Finding

# How long to wait after a failure: for ranks that fail alike, for the failure behind an echo, and for
# a rank that is on its way out with a status yet to tell.
_FELLOWS, _BEHIND_AN_ECHO, _ON_ITS_WAY_OUT = 0.2, 1.5, 10.0
# A failure that the launcher neither ends the job for nor restarts it for is shown after this long.
_UNANSWERED_FAILURE = 10.0
# Once a node has left, this much standing still shows that the job needed it.
_STILL_AFTER_A_DEPARTURE = 2.0


def after_doom(state: JobState, now: float, doomed_at: float) -> Action | None:
    """Gather the evidence, and then end the attempt."""
    attempt, waited = state.attempt, now - doomed_at
    asking = stalls.is_asking(state)
    if not asking and attempt.round.asked_at < (attempt.failed_at if attempt.failures else doomed_at):
        return stalls.ask(state)
    if state.signal and not failures.first_failure(attempt.failures[: state.signal.failures_before]):
        return None if asking and waited <= _FELLOWS else reports.finish_on_signal(state, now, state.signal)
    if failures.first_failure(attempt.failures) or attempt.known_cause or _killed_nodes(state):
        ready = waited > (_BEHIND_AN_ECHO if asking else _FELLOWS)
    elif waited < _ON_ITS_WAY_OUT and any(each.state == "exiting" for each in state.ranks.values()):
        return stalls.ask(state) if now - attempt.round.asked_at > _FELLOWS else None
    else:
        ready = not asking and (all_ended(state, now) or waited > _BEHIND_AN_ECHO)
    return _fail(state, now, *_root_cause(state, now)) if ready else None


def after_success(state: JobState, now: float) -> Action | None:
    if stalls.is_asking(state) or state.attempt.round.asked_at < state.attempt.progress_at:
        return stalls.ask(state)
    return _show_failure(state, now, "the job ended well, after a failure") or Finish(
        reports.of_job(state, now, None), 0
    )


def after_hang(state: JobState, now: float, hang: Hang) -> Action | None:
    attempt = state.attempt
    explained = any(each.is_own for each in attempt.failures) or hang.finding.cause == "peer-exited"
    if any(each.restartable for each in state.ranks.values()) and not contact.silent(state, now):
        return KillRanks(None if explained else hang.finding)
    if attempt.failures and explained:
        return _fail(state, now, *_root_cause(state, now))
    return _fail(state, now, hang.finding, 1)


def lost_nodes(state: JobState, now: float) -> Doom | None:
    """A node is lost only when it is out of reach and the job's collectives have stopped."""
    settings, attempt = state.settings, state.attempt
    missing = [node for node in contact.troubled(state) if node not in attempt.ended]
    left = [node for node in missing if contact.has_left(state, node)]
    # It has ended its ranks, which only an elastic job may outlive.
    needed = not settings.elastic or left == [NODE_0]
    if left and (needed or _has_stopped(state, now, _STILL_AFTER_A_DEPARTURE)):
        return Doom(contact.why_lost(state, left))
    if state.is_node_0:
        lost = [node for node in missing if state.nodes[node].unheard_for(now) >= contact.LOST_AFTER]
        # Silence alone kills nothing, unless the user asked for that, or has brought another node.
        allowed = bool(lost) and (settings.recover or bool(recovery.spares(state)))
    else:
        lost = missing if contact.master_is_lost(state, now) else []
        allowed = settings.recover
    if lost and allowed and _has_stopped(state, now, contact.LOST_AFTER):
        return Doom(contact.why_lost(state, lost))
    return None


def all_ended(state: JobState, now: float) -> bool:
    """A node whose own ranks have finished does not wait for one that is out of reach."""
    ended = state.attempt.ended
    return state.here in ended and all(
        node in ended or contact.is_out_of_reach(state, node, now) for node in state.watched
    )


def unanswered_failure(state: JobState, now: float) -> ShowFailure | None:
    if state.attempt.launcher_restarted:
        return _show_failure(state, now, "restarting after a failure")
    if now - state.attempt.failed_at > _UNANSWERED_FAILURE:
        return _show_failure(state, now, "the job goes on after a failure")
    return None


def _has_stopped(state: JobState, now: float, seconds: float) -> bool:
    """Ranks that are busy with their own work have not missed the node yet, and it may be back in time."""
    attempt = state.attempt
    waiting = any(attempt.waits[node].longest for node in state.watched if _is_heard(state, node))
    return now - attempt.progress_at >= seconds and (
        waiting or now - attempt.movement_at >= contact.LOST_AFTER
    )


def _is_heard(state: JobState, node: int) -> bool:
    return node in state.attempt.waits and state.nodes[node].contact is Contact.CONNECTED


def _killed_nodes(state: JobState) -> list[int]:
    """The job fails with nothing but echoes, so a node that has hung up was killed with its ranks."""
    if failures.first_failure(state.attempt.failures):
        return []
    return [
        node
        for node in contact.troubled(state)
        if node not in state.attempt.ended and state.nodes[node].contact is not Contact.SILENT
    ]


def _root_cause(state: JobState, now: float) -> tuple[Finding, int]:
    attempt = state.attempt
    if attempt.known_cause:
        return attempt.known_cause, 1
    if killed := _killed_nodes(state):
        return contact.why_lost(state, killed), 1
    silent = contact.silent(state, now) if state.is_node_0 or contact.master_is_lost(state, now) else []
    if silent and not failures.first_failure(attempt.failures):
        return contact.why_silent(state, silent), 1
    return failures.root_cause(attempt.failures, state, attempt.hang_before_failure)


def _fail(state: JobState, now: float, finding: Finding, status: int) -> Action | None:
    if state.is_node_0:
        return recovery.after_failure(state, now, finding, status)
    if state.master_withdrew or state.signal or not state.settings.restarts:
        return Finish(reports.of_job(state, now, finding), status)
    if contact.master_is_lost(state, now):
        return recovery.without_master(state, now, finding, status)
    return None  # Node 0 may yet come back, and restart the job.


def _show_failure(state: JobState, now: float, heading: str) -> ShowFailure | None:
    attempt = state.attempt
    if attempt.failure_shown or not (state.is_node_0 and any(each.is_own for each in attempt.failures)):
        return None
    finding = _root_cause(state, now)[0]
    return ShowFailure(finding, f"{heading}. {finding.summary}\n{finding.traceback}".rstrip())
