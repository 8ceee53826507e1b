"""The next thing to do about a job, as a pure function of its state and the time."""

from __future__ import annotations

from rankup.cause_id import CauseId
from rankup.coordinator import (
    contact,
    endings,
    fencing,
    membership,
    outages,
    recovery,
    reports,
    resuming,
    slow_ranks,
    stalls,
)
from rankup.job.attempts import Phase
from rankup.job.events import Action, Finish, Note
from rankup.job.nodes import NODE_0, Role
from rankup.job.state import JobState

# After this long without node 0's answer to a signal, a node passes it on alone.
_SIGNAL_PATIENCE = 1.0


def decide(state: JobState, now: float) -> Action | None:
    """Call it again once the action has been folded into `state`, until there is none."""
    if state.phase is Phase.FINISHED:
        return None
    if not state.is_node_0 and (fence := fencing.decide(state, now)):
        return fence
    if now < state.stale_until and not state.signal:
        return None
    return _on_node_0(state, now) if state.is_node_0 else _on_other_node(state, now)


def _on_node_0(state: JobState, now: float) -> Action | None:
    if action := membership.unfit_spare(state) or membership.returning_node(state, now):
        return action
    if state.phase is Phase.RUNNING and (verdict := resuming.decide(state, now)):
        return verdict
    if state.is_running:
        urgent = _news(state) or contact.note(state, now) or _while_running(state, now)
        return urgent or slow_ranks.decide(state, now)
    if state.signal:
        return reports.finish_on_signal(state, now, state.signal)
    return (
        membership.assemble(state, now) if state.phase is Phase.ASSEMBLING else membership.start(state, now)
    )


def _on_other_node(state: JobState, now: float) -> Action | None:
    settings, me = state.settings, state.nodes[state.here]
    is_member = me.role is Role.ACTIVE
    leaves_alone = settings.elastic or not is_member
    if state.signal and (leaves_alone or now - state.signal.at > _SIGNAL_PATIENCE):
        return reports.finish_on_signal(state, now, state.signal)
    if me.role is Role.EXCLUDED and me.reason and not settings.excluded_nodes_stay:
        return recovery.stop(state, now, me.reason, 1, "the job goes on without this node", requeue=True)
    if is_member and state.is_running and not state.held:
        in_charge = state.node_0_withdrew or contact.is_unheard(state, NODE_0, now)
        return contact.note(state, now) or (_while_running(state, now) if in_charge else None)
    # A spare cannot see whether the job still trains, so it takes no closed connection for proof.
    is_lost = contact.node_0_is_lost if is_member else contact.node_0_is_silent_for_good
    if not (state.node_0_withdrew or is_lost(state, now)):
        return None
    if state.node_0_withdrew and not is_member:
        return Finish(reports.of_job(state, now, None), 0, note="the job takes no more nodes")
    if settings.restarts:
        return recovery.without_node_0(state, now, contact.why_lost(state, [NODE_0]), 1)
    finding = contact.blame(state, CauseId.PEER_EXITED, [NODE_0], "left before the job started.")
    return Finish(reports.of_job(state, now, finding), 1)


def _while_running(state: JobState, now: float) -> Action | None:
    action: Action | None
    if action := stalls.close_round(state, now):
        return action
    if state.phase is Phase.FAILING:
        return endings.while_failing(state, now)
    if action := endings.diagnose_failures(state):
        return action
    if endings.all_ended(state, now):
        return endings.after_success(state, now)
    if action := outages.decide(state, now) or endings.unanswered_failure(state, now):
        return action
    if endings.is_left_to_silent_nodes(state, now):
        return None
    if (hang := stalls.must_end(state, now)) and (action := endings.after_hang(state, now, hang)):
        return action
    growth = membership.grow(state, now) if state.is_node_0 else None
    return growth or stalls.announce(state, now) or stalls.take_snapshots(state, now)


def _news(state: JobState) -> Note | None:
    for text in state.blind_spots:
        if text not in state.said:
            return Note(text, key=text)
    for node in contact.troubled(state) if state.settings.elastic else ():
        if (
            contact.has_left(state, node)
            and not state.nodes[node].is_done
            and f"left {node}" not in state.said
        ):
            return Note(f"{state.hostname(node)} has left the job", key=f"left {node}")
    return None
