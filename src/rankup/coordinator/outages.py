"""A running attempt misses a node. An outage may heal, so a node is given up only if that gains something."""

from __future__ import annotations

from rankup.coordinator import checkpoints, contact, membership, recovery
from rankup.job.events import Action, ExpectRestart, FailAttempt, Note
from rankup.job.nodes import NODE_0, Contact
from rankup.job.state import JobState

# Once a node has left, this much standing still shows that the job needed it.
_STILL_AFTER_A_DEPARTURE = 2.0
# After this much silence the nodes load what a restart needs, so that it is ready when the wait is over.
_EXPECT_AFTER = 4.0


def decide(state: JobState, now: float) -> Action | None:
    """No node is given up while the job's collectives go on."""
    settings = state.settings
    missing = [node for node in contact.troubled(state) if not state.nodes[node].is_done]
    if not missing:
        return None
    left = [node for node in missing if contact.has_left(state, node)]
    # It has ended its ranks, which only an elastic job may outlive.
    needed = not settings.elastic or left == [NODE_0]
    if left and (needed or _has_stopped(state, now, _STILL_AFTER_A_DEPARTURE)):
        return FailAttempt(contact.why_lost(state, left))
    if state.is_node_0:
        return _on_node_0(state, now, missing)
    if settings.recover and contact.node_0_is_lost(state, now) and _has_stopped(state, now):
        return FailAttempt(contact.why_lost(state, missing))
    return None


def _on_node_0(state: JobState, now: float, missing: list[int]) -> Action | None:
    settings = state.settings
    # Silence alone ends nothing, unless the user asked for that, or has brought another node.
    if state.nodes[NODE_0].is_done or not (settings.recover or recovery.spares(state)):
        return None
    lost = [node for node in missing if state.nodes[node].unheard_for(now) >= contact.LOST_AFTER]
    if not (lost and _has_stopped(state, now)):
        return _expect_restart(state, now, missing)
    # The ranks of a rankup that is gone have died with it.
    if _can_go_on_without(state, lost) or any(contact.is_gone(state, node, now) for node in lost):
        return FailAttempt(contact.why_lost(state, lost))
    if not settings.recover:
        return None
    since = max(state.attempt.progress_at, _first_missed(state, lost))
    names, limit = contact.names(state, lost), settings.outage_limit
    if membership.has_waited(state, now - since, limit):
        why = f"{names} has not come back in {now - since:.0f} s, and no node has come in its place"
        return recovery.stop(state, now, contact.why_lost(state, lost), 1, why, requeue=True)
    if (key := f"outage {_first_missed(state, lost)}") in state.said:
        return None
    how = "start one with the lost node's command, or with --spare"
    return Note(f"waiting up to {limit:.0f} s for {names} to come back, or for another node: {how}", key)


def _expect_restart(state: JobState, now: float, missing: list[int]) -> ExpectRestart | None:
    since = _first_missed(state, missing)
    if (
        now - max(since, state.attempt.progress_at) < _EXPECT_AFTER
        or (key := f"expect {since}") in state.said
    ):
        return None
    return ExpectRestart(state.attempt.number + 1, key) if _can_go_on_without(state, missing) else None


def _can_go_on_without(state: JobState, nodes: list[int]) -> bool:
    # A restart would tear the only checkpoint, whose save can still finish if the nodes come back.
    if checkpoints.none_whole(state):
        return False
    return state.restarts < state.settings.max_restarts and membership.can_do_without(state, nodes)


def _first_missed(state: JobState, nodes: list[int]) -> float:
    return min(state.nodes[node].unheard_since or 0.0 for node in nodes)


def _has_stopped(state: JobState, now: float, seconds: float = contact.LOST_AFTER) -> bool:
    """Ranks that are busy with their own work have not missed the node yet, and it may be back in time."""
    attempt = state.attempt
    waiting = any(
        each.longest for node in state.watched if _is_heard(state, node) for each in attempt.waits[node]
    )
    return now - attempt.progress_at >= seconds and (
        waiting or now - attempt.movement_at >= contact.LOST_AFTER
    )


def _is_heard(state: JobState, node: int) -> bool:
    return node in state.attempt.waits and state.nodes[node].contact is Contact.CONNECTED
