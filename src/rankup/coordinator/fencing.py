"""Keeps a node that is cut off from writing beside the node that takes its place.

Node 0 cannot reach such a node, so the node must hold its own ranks still, and sooner than node 0 would give
it up. Only node 0's word lets them go on.
"""

from __future__ import annotations

from rankup.coordinator import contact
from rankup.job.attempts import Phase
from rankup.job.events import Hold, Release
from rankup.job.nodes import NODE_0, NodeState
from rankup.job.state import JobState

HOLD_AFTER = contact.LOST_AFTER - 4.0
_MAY_WRITE = (NodeState.LAUNCHING, NodeState.RUNNING, NodeState.STOPPING)


def decide(state: JobState, now: float) -> Hold | Release | None:
    """On any node but node 0."""
    if state.held:
        is_back = contact.is_back(state, NODE_0, now) and now >= state.stale_until
        if is_back or state.node_0_withdrew:
            return Release("this node has kept its place, so its ranks go on")
    elif _can_be_replaced(state) and (why := _why_hold(state, now)):
        return Hold(f"{why}. Holding its ranks still, until it is known that no other node has their place.")
    return None


def _why_hold(state: JobState, now: float) -> str:
    if now < state.stale_until and state.paused_for >= HOLD_AFTER:
        return f"this node has stood still for {state.paused_for:.0f} s"
    if state.nodes[NODE_0].unheard_for(now) < HOLD_AFTER or contact.is_gone(state, NODE_0, now):
        return ""
    trains = state.phase is Phase.RUNNING and now - state.attempt.progress_at < HOLD_AFTER
    return "" if trains else f"this node is cut off from {state.hostname(NODE_0)}"


def _can_be_replaced(state: JobState) -> bool:
    """Node 0 gives up no node once its own ranks have finished."""
    decides = not (state.node_0_withdrew or state.nodes[NODE_0].is_done)
    return state.settings.restarts and decides and state.nodes[state.here].state in _MAY_WRITE
