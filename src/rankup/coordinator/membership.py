"""Between attempts, on node 0: which nodes make the next one, and whether it can start."""

from __future__ import annotations

from collections.abc import Collection

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Cure
from rankup.coordinator import checkpoints, contact, recovery, reports
from rankup.job.events import Action, Exclude, Finish, Note, Prepare, Readmit, Restart, Start
from rankup.job.nodes import NODE_0, Contact, NodeState, Role
from rankup.job.saving import SAVE_LIMIT
from rankup.job.spec import Node
from rankup.job.state import JobState
from rankup.job.training import LastSave
from rankup.phrases import count
from rankup.report import Finding

# An elastic job waits this long for nodes that were started at the same moment.
_LAST_CALL = 2.0
# Rather than shrink, a job waits this long for a node that is still in its own preflight.
_NEWCOMERS_CHECK = 30.0
# Rather than slow all nodes down, it waits this long for one.
_REPLACEMENTS_CHECK = 180.0
# Once node 0 is through the preflight, the others get this long: if it has failed, and if not.
_LAST_OUTCOMES, _OUTCOME_TIME = 10.0, 180.0
# Beyond its grace and a save, a node gets this long to end its ranks.
_STOP_TIME = 60.0
# A job that cannot replace a node waits this long for one that is silent before the start.
_SILENT_AT_THE_START = 120.0


def assemble(state: JobState, now: float) -> Action | None:
    """No attempt begins while a node that is in reach may still run a rank of the last."""
    if action := _drop_missing(state, now) or recovery.repeat_offenders(state):
        return action
    waited, settings = now - state.phase_since, state.settings
    if unready := [node for node in state.active if state.nodes[node].state is not NodeState.READY]:
        if stuck := next(filter(None, (state.nodes[node].reason for node in unready)), None):
            return _drop(state, now, [node for node in unready if state.nodes[node].reason == stuck], stuck)
        may_save = any(state.nodes[node].state is NodeState.STOPPING for node in unready)
        if waited < settings.grace + _STOP_TIME + (SAVE_LIMIT if may_save else 0.0):
            return None
        return _drop(
            state, now, unready, contact.blame(state, CauseId.RANK_STALLED, unready, "cannot end its ranks.")
        )
    if damage := checkpoints.none_whole(state):
        return recovery.stop(state, now, damage, 1, checkpoints.NONE_WHOLE)
    members = choose(state)
    if len(members) < state.most_members and waited < _NEWCOMERS_CHECK and _newcomer_is_checking(state):
        return None
    if len(members) >= settings.min_nodes:
        return _prepare(state, members)
    assert state.last_failure
    if has_waited(state, waited, settings.replace_within):
        why = f"no node has come to make up the {settings.min_nodes} in {waited:.0f} s"
        return recovery.stop(state, now, state.last_failure, state.last_status, why, requeue=True)
    if (key := f"waiting {state.preparation}") not in state.said:
        wanted = count(settings.min_nodes - len(members), "more node")
        how = "start it with the lost node's command, or with --spare"
        return Note(f"waiting up to {settings.replace_within:.0f} s for {wanted}: {how}", key)
    return None


def start(state: JobState, now: float) -> Action | None:
    """Once every member has come through the preflight."""
    if action := _drop_missing(state, now):
        return action
    owing = [node for node in state.members if node not in state.prepared]
    outcomes = [state.prepared[node] for node in state.members if node in state.prepared]
    if NODE_0 in state.prepared and (
        failure := next(filter(None, (each.failure for each in outcomes)), None)
    ):
        if set(owing).difference(contact.troubled(state)) and now - state.prepared_at < _LAST_OUTCOMES:
            return None
        return _after_failed_check(state, now, failure)
    if owing:
        # Node 0 directs the preflight, which has deadlines of its own.
        if NODE_0 in owing or now - state.prepared_at < _OUTCOME_TIME:
            return None
        finding = contact.blame(state, CauseId.RANK_STALLED, owing, "does not come out of the preflight.")
        return _drop(state, now, owing, finding)
    plan, settings = state.prepared[NODE_0], state.settings
    behind_firewall = settings.restarts and not all(state.nodes[node].direct for node in state.members)
    return Start(
        state.attempt.number + 1,
        state.restarts,
        settings.max_restarts,
        restartable=settings.restarts,
        forwarded=len(state.members) > 1 and (plan.one_port or behind_firewall),
        plan=plan,
        checkpoints=checkpoints.mode(settings),
        torn=checkpoints.torn(state),
    )


def grow(state: JobState, now: float) -> Restart | None:
    """As under torchrun, an elastic job restarts to take in a node, and that counts as no restart."""
    if not state.settings.elastic or now - state.ready_at < _LAST_CALL or not recovery.spares(state):
        return None
    new = [node for node in choose(state) if node not in state.members]
    if not new or any(state.nodes[node].is_done for node in state.active):
        return None
    decision = f"Restarting to take in {contact.names(state, new)}."
    report, last_save = (
        reports.of_attempt(state, now, None, decision),
        LastSave(state.settings.jit_checkpoint),
    )
    return Restart(report, 0, None, recheck=True, note=decision, last_save=last_save)


def unfit_spare(state: JobState) -> Exclude | None:
    for number, node in state.nodes.items():
        if node.state is NodeState.UNFIT and node.reason:
            note = f"Turning {node.node.hostname} away: it fails the preflight. {node.reason.summary}"
            return Exclude((number,), node.reason, note=note)
    return None


def returning_node(state: JobState, now: float) -> Readmit | Exclude | None:
    """A node that was given up is in reach again. It has killed its ranks, and may take a free place."""
    for number, node in state.nodes.items():
        if node.state is NodeState.LOST and node.reason and contact.is_back(state, number, now):
            name, settings = node.node.hostname, state.settings
            if len(choose(state)) < settings.max_nodes or settings.excluded_nodes_stay:
                return Readmit(
                    number, f"{name} is back, and may take a free place if it passes the preflight."
                )
            return Exclude((number,), node.reason, note=f"{name} is back, but another node has its place.")
    return None


def can_do_without(state: JobState, nodes: Collection[int]) -> bool:
    """Whether enough nodes are ready to take their places, or the job may shrink."""
    return len(choose(state, without=nodes)) >= _fewest(state, state.members)


def has_waited(state: JobState, waited: float, limit: float) -> bool:
    """For a node. One that is in its own preflight at the limit gets as long again."""
    return waited >= (2 * limit if _newcomer_is_checking(state) else limit)


def choose(state: JobState, without: Collection[int] = ()) -> list[int]:
    """The members of the next attempt, by node rank. Those that stay keep theirs, if the size allows."""
    staying = {node for node in state.active if not contact.has_left(state, node) and node not in without}
    places: list[int | None] = [node if node in staying else None for node in state.members]
    waiting = sorted(recovery.spares(state), key=lambda node: state.nodes[node].node.spare)
    regular = len(staying) + sum(not state.nodes[node].node.spare for node in waiting)
    size = min(max(len(places), state.most_members, regular), state.settings.max_nodes)
    places += [None] * (size - len(places))
    for number in list(waiting):
        wanted = state.nodes[number].node.node_rank
        if wanted is not None and wanted < len(places) and places[wanted] is None:
            places[wanted] = number
            waiting.remove(number)
    movable = (node for node in waiting if state.nodes[node].node.movable)
    places = [next(movable, None) if node is None else node for node in places]
    while None in places:
        last = places.pop()
        if last is not None:
            places[places.index(None)] = last
    return [node for node in places if node is not None]


def _prepare(state: JobState, members: list[int]) -> Prepare:
    notes = [
        f"{state.hostname(node)} joins as node {rank}."
        for rank, node in enumerate(members)
        if state.nodes[node].role is Role.SPARE
    ]
    check = bool(notes) or state.recheck or not state.attempt.number
    if len(members) < len(state.members):
        notes.append(f"Going on with {count(len(members), 'node')}.")
    replaceable = _replaceable(state, members) if check else ()
    late = _late(state, members)
    return Prepare(state.preparation + 1, tuple(members), check, late, replaceable, " ".join(notes[-8:]))


def _late(state: JobState, members: Collection[int]) -> dict[int, Node]:
    return {node: state.nodes[node].node for node in members if state.nodes[node].node.late}


def _replaceable(state: JobState, members: list[int]) -> tuple[int, ...]:
    """Those for which a node is waiting or about to, or without which the job may go on."""
    taken = set(members)
    waiting = [
        each.node
        for number, each in state.nodes.items()
        if each.state in (NodeState.SPARE, NodeState.CHECKING)
        and each.contact is Contact.CONNECTED
        and number not in taken
    ]
    any_will_do = any(each.movable for each in waiting) or len(members) > _fewest(state, members)
    wanted = {each.node_rank for each in waiting}
    return tuple(node for rank, node in enumerate(members) if rank and (any_will_do or rank in wanted))


def _fewest(state: JobState, members: Collection[int]) -> int:
    """A job shrinks to be rid of a node only if the user has asked for recovery."""
    return state.settings.min_nodes if state.settings.recover else len(members)


def _newcomer_is_checking(state: JobState) -> bool:
    return any(
        node.state is NodeState.CHECKING and node.contact is Contact.CONNECTED
        for node in state.nodes.values()
    )


def _drop_missing(state: JobState, now: float) -> Action | None:
    troubled = contact.troubled(state)
    if state.settings.restarts:
        # A node that is cut off holds its ranks only once their collectives have stopped.
        is_held = not state.attempt.number or now - state.attempt.progress_at >= contact.LOST_AFTER
        is_lost = contact.is_out_of_reach if is_held else contact.is_gone
        if not (lost := [node for node in troubled if is_lost(state, node, now)]):
            return None
        note = f"Giving up on {contact.names(state, lost)}, which is out of reach."
        return Exclude(tuple(lost), contact.why_lost(state, lost), lost=True, note=note)
    if gone := [node for node in troubled if contact.is_gone(state, node, now)]:
        return _drop(
            state, now, gone, contact.blame(state, CauseId.PEER_EXITED, gone, "left before the job started.")
        )
    if silent := [node for node in troubled if state.nodes[node].unheard_for(now) > _SILENT_AT_THE_START]:
        return _drop(state, now, silent, contact.why_silent(state, silent))
    return None


def _drop(state: JobState, now: float, nodes: list[int], finding: Finding) -> Action:
    if not state.settings.restarts:
        return Finish(reports.of_job(state, now, finding), 1)
    if NODE_0 in nodes:
        return recovery.stop(state, now, finding, 1, "no node can replace node 0", requeue=True)
    return Exclude(tuple(nodes), finding, note=f"Excluding {contact.names(state, nodes)}. {finding.summary}")


def _after_failed_check(state: JobState, now: float, finding: Finding) -> Action | None:
    named = recovery.nodes_of(state, finding)
    if named and set(named) <= set(state.replaceable):
        return _replace(state, now, named, finding)
    # The others have worked together, so where it is not clear, the fault came with the newcomers.
    if suspects := [node for node in state.newcomers if node in named or not named]:
        return _drop(state, now, suspects, finding)
    curable = causes.of(finding.cause).cure is not Cure.NONE or bool(state.attempt.number)
    if not (state.settings.recover and curable):
        return Finish(reports.of_job(state, now, finding), 1)
    if named:
        return _drop(state, now, named, finding)
    return recovery.stop(state, now, finding, 1, "the machines fail the preflight", requeue=True)


def _replace(state: JobState, now: float, nodes: list[int], finding: Finding) -> Action | None:
    """The preflight was told that these nodes can go, so it may have held a costly repair back."""
    if can_do_without(state, nodes):
        return _drop(state, now, nodes, finding)
    if _newcomer_is_checking(state) and now - state.prepared_at < _REPLACEMENTS_CHECK:
        return None
    note = f"No node can replace {contact.names(state, nodes)}, so the nodes are checked again for a repair."
    return Prepare(state.preparation + 1, state.members, True, _late(state, state.members), note=note)
