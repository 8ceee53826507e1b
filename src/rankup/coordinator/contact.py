"""What it means that a node is out of reach: by itself, nothing, since its ranks may be training on."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.job.attempts import Phase
from rankup.job.events import NoteContact
from rankup.job.nodes import NODE_0, Contact, Role
from rankup.job.state import JobState
from rankup.phrases import listing
from rankup.report import Finding

# Seconds without a word: before a node is not waited for, and before a closed connection is taken to stay so.
_UNHEARD, _RECONNECT_TIME = 2.0, 3.0
# Before a silent node can be given up.
LOST_AFTER = 12.0
# The others wait this much longer for node 0 than it waits for them, so that they learn how the job ended.
_LAST_WORD = 40.0
# What was sent during an outage has arrived this long after it.
_BACKLOG_TIME = 1.0


def peers(state: JobState) -> list[int]:
    """The nodes whose word this one needs."""
    if state.is_node_0:
        return [node for node in state.active if node != NODE_0]
    return [] if state.node_0_withdrew else [NODE_0]


def troubled(state: JobState) -> list[int]:
    """The peers that are not connected."""
    return [node for node in peers(state) if state.nodes[node].contact is not Contact.CONNECTED]


def has_left(state: JobState, node: int) -> bool:
    return state.nodes[node].contact is Contact.LEFT


def is_unheard(state: JobState, node: int, now: float) -> bool:
    return has_left(state, node) or state.nodes[node].unheard_for(now) > _UNHEARD


def is_gone(state: JobState, node: int, now: float) -> bool:
    """Whether its rankup seems to have ended."""
    known = state.nodes[node]
    return has_left(state, node) or (
        known.contact is Contact.HUNG_UP and now - known.contact_since > _RECONNECT_TIME
    )


def is_back(state: JobState, node: int, now: float) -> bool:
    """Whether it is in reach, and all that it said meanwhile has been heard."""
    known = state.nodes[node]
    return known.contact is Contact.CONNECTED and now - known.contact_since >= _BACKLOG_TIME


def is_out_of_reach(state: JobState, node: int, now: float) -> bool:
    return is_gone(state, node, now) or state.nodes[node].unheard_for(now) >= LOST_AFTER


def node_0_is_silent_for_good(state: JobState, now: float) -> bool:
    settings, waited = state.settings, state.nodes[NODE_0].unheard_for(now)
    if not settings.restarts:
        limit = 0.0
    elif state.nodes[state.here].role is not Role.ACTIVE:
        # srun requeues nothing until its spares have exited.
        limit = 0.0 if is_gone(state, NODE_0, now) else settings.outage_limit
    elif state.phase is Phase.RUNNING:
        limit, waited = settings.outage_limit, min(waited, now - state.attempt.progress_at)
    else:
        limit, waited = settings.replace_within, min(waited, now - state.phase_since)
    return has_left(state, NODE_0) or waited >= limit + _LAST_WORD


def node_0_is_lost(state: JobState, now: float) -> bool:
    return is_gone(state, NODE_0, now) or node_0_is_silent_for_good(state, now)


def silent(state: JobState, now: float) -> list[int]:
    """The peers that may still run ranks, and have not been heard of."""
    return [
        node
        for node in troubled(state)
        if not state.nodes[node].is_done and not has_left(state, node) and is_unheard(state, node, now)
    ]


def note(state: JobState, now: float) -> NoteContact | None:
    away = {node for node in silent(state, now) if is_out_of_reach(state, node, now)}
    if lost := sorted(node for node in away if not state.nodes[node].missed):
        return NoteContact(
            tuple(lost), True, f"lost contact with rankup on {names(state, lost)}. The job goes on."
        )
    back = [
        node
        for node in peers(state)
        if state.nodes[node].missed and state.nodes[node].contact is Contact.CONNECTED
    ]
    if back:
        return NoteContact(tuple(back), False, f"in contact with rankup on {names(state, back)} again")
    return None


def why_lost(state: JobState, nodes: Sequence[int]) -> Finding:
    if all(has_left(state, node) for node in nodes):
        return blame(state, CauseId.JOB_KILLED, nodes, "has left the job.")
    if all(state.nodes[node].contact is not Contact.SILENT for node in nodes) and not state.own_link_down:
        return blame(
            state, CauseId.JOB_KILLED, nodes, "is gone: rankup was killed there, or the host restarted."
        )
    return why_silent(state, nodes)


def why_silent(state: JobState, nodes: Sequence[int]) -> Finding:
    if state.own_link_down:
        return blame(state, CauseId.PEER_UNREACHABLE, [state.here], "has lost its network link.")
    here = state.hostname(state.here)
    what = f"fell silent, as seen from {here}: the link is cut, or the host is down or frozen."
    return blame(state, CauseId.PEER_UNREACHABLE, nodes, what)


def blame(state: JobState, cause: CauseId, nodes: Sequence[int], what_happened: str) -> Finding:
    """A finding whose summary is the names of `nodes` and then `what_happened`."""
    hosts = tuple(dict.fromkeys(map(state.hostname, nodes)))
    members = set(state.members)
    ranks = tuple(rank for node in nodes if node in members for rank in state.nodes[node].node.ranks)
    remedies = advise(cause, Facts(under_rankup=True))
    return Finding(cause, "certain", f"{listing(hosts)} {what_happened}", ranks, hosts, remedies=remedies)


def names(state: JobState, nodes: Sequence[int]) -> str:
    return listing(dict.fromkeys(map(state.hostname, nodes)))
