"""How each event and action changes the `JobState`. Nothing else does, so a job's entries rebuild it."""

from __future__ import annotations

from dataclasses import replace

from rankup.job import events, fold_evidence, fold_profiles, fold_training, fold_worlds
from rankup.job.attempts import ATTEMPT, AttemptRecord, FailureDiagnosis, PastAttempt, Phase, SnapshotRound
from rankup.job.events import Entry
from rankup.job.failures import USER_SIGNALS, ProcessFailure
from rankup.job.hang import HangKind
from rankup.job.nodes import NODE, NODE_0, Contact, NodeRecord, NodeState, Role
from rankup.job.profiles import ProfileRound, SlowRankSearch
from rankup.job.state import EndingSignal, JobState
from rankup.report import Finding, Period

# A job may run for a month.
MOST_WARNINGS, MOST_STALLS, MOST_ATTEMPTS, MOST_SAID = 20, 100, 200, 1000
_WINDING_DOWN = 60.0
_BY_RANKS = {"absent": NodeState.LAUNCHING, "running": NodeState.RUNNING, "finished": NodeState.FINISHED}
# What a node becomes when it says that it is ready, and when it says that it is not.
_WHEN_READY = {
    NodeState.JOINING: (NodeState.READY, NodeState.READY),
    NodeState.CHECKING: (NodeState.SPARE, NodeState.UNFIT),
    NodeState.STOPPING: (NodeState.READY, NodeState.STUCK),
}


def apply(state: JobState, entry: Entry) -> None:
    """An event that the tables have no place for has come too late, and changes no state."""
    node, at, what = entry.node, entry.at, entry.what
    if isinstance(what, events.Action):
        _apply_action(state, what, at, own=node == state.here)
    elif isinstance(what, events.ProfilesDiagnosed):
        fold_profiles.on_diagnosis(state, what)
    elif isinstance(what, events.Diagnosis):
        fold_evidence.on_diagnosis(state, what)
    elif isinstance(what, events.Joined):
        state.nodes[node] = NodeRecord.of(what.node)
    elif isinstance(what, events.ContactChanged):
        _on_contact(state, node, what, at)
    elif isinstance(what, events.Woke):
        state.paused_for, state.stale_until = what.paused_for, at + what.stale_for
    elif isinstance(what, events.Signalled):
        _on_signal(state, node, what, at)
    elif isinstance(what, events.Ready):
        _on_ready(state, state.nodes[node], what, at)
    elif state.nodes[node].role is not Role.ACTIVE:
        pass  # What a node says once it has been given up is about an attempt that is over.
    elif isinstance(what, events.TrainingEvent):
        fold_training.apply_event(state, what)
    elif isinstance(what, events.Prepared):
        if what.number == state.preparation:
            state.prepared[node], state.prepared_at = what.outcome, at
    elif state.is_running:
        _apply_to_attempt(state, node, what, at)


def _on_ready(state: JobState, known: NodeRecord, ready: events.Ready, at: float) -> None:
    if outcomes := _WHEN_READY.get(known.state):
        _move(known, outcomes[ready.unfit is not None])
        known.reason, known.direct, state.ready_at = ready.unfit, ready.direct, at


def _on_contact(state: JobState, node: int, change: events.ContactChanged, at: float) -> None:
    known = state.nodes[node]
    known.contact, known.contact_since, state.own_link_down = change.contact, at, change.own_link_down
    if change.contact is Contact.CONNECTED:
        known.unheard_since = None
    elif known.unheard_since is None:
        known.unheard_since = at - change.unheard_for
    if change.contact is Contact.LEFT:
        state.attempt.waits.pop(node, None)


def _on_signal(state: JobState, node: int, caught: events.Signalled, at: float) -> None:
    is_active = state.nodes[node].role is Role.ACTIVE
    if caught.number in USER_SIGNALS and caught.rank is None:
        state.attempt.user_signal_at = at
    elif node == state.here or (is_active and not state.settings.elastic):
        # An elastic job outlives any node but node 0, and no job needs a spare.
        state.signal = state.signal or EndingSignal(
            node, caught.number, at, len(state.attempt.failures), caught.rank
        )
        _fail(state, at)


def _apply_to_attempt(state: JobState, node: int, event: events.NodeEvent, at: float) -> None:
    attempt = state.attempt
    if isinstance(event, events.Heartbeat):
        _on_heartbeat(state, node, event, at)
        fold_profiles.on_heartbeat(state, node, event, at)
    elif isinstance(event, events.Profiles):
        fold_profiles.on_profiles(attempt.slow, node, event)
    elif isinstance(event, events.Placed):
        state.nodes[node].node = replace(state.nodes[node].node, first_rank=event.first_rank)
    elif isinstance(event, events.Snapshots):
        fold_evidence.on_snapshots(attempt, node, event, at)
    elif isinstance(event, events.Failed):
        _on_failure(state, event.failure, at)
    elif isinstance(event, (events.RanksChanged, events.CommandEnded)):
        new = _BY_RANKS[event.now] if isinstance(event, events.RanksChanged) else NodeState.EXITED
        if NODE.allows(state.nodes[node].state, new):
            _move(state.nodes[node], new)
    elif isinstance(event, events.SurvivorsKept):
        attempt.survivors_kept = True
        if attempt.failures:
            _fail(state, at)
    elif isinstance(event, events.LauncherRestarted):
        attempt.launcher_restarted = bool(attempt.failures) and state.phase is Phase.RUNNING
        if attempt.failure_shown or not (state.is_node_0 and any(each.is_own for each in attempt.failures)):
            _forget_failures(attempt)
        if not attempt.failures and state.phase is Phase.RUNNING:
            attempt.known_cause = None
    elif isinstance(event, events.BlindSpot) and event.is_over:
        state.blind_spots = tuple(text for text in state.blind_spots if text != event.text)
    elif isinstance(event, events.BlindSpot) and event.text not in state.blind_spots:
        state.blind_spots = (*state.blind_spots, event.text)[:MOST_WARNINGS]


def _on_heartbeat(state: JobState, node: int, heartbeat: events.Heartbeat, at: float) -> None:
    attempt = state.attempt
    fold_worlds.on_waits(attempt, node, heartbeat.waits, at)
    attempt.completed.update(heartbeat.completed)
    attempt.ray_hosts.update(heartbeat.ray_hosts)
    if heartbeat.code:
        attempt.movement_at = at
    # A server that waits for requests is doing all that it can.
    if not (heartbeat.collectives or attempt.is_idle):
        return
    fold_evidence.note_progress(attempt, at)
    if state.past and any(heartbeat.completed.values()):
        _count_lost_time(state.past[-1], at)


def _on_failure(state: JobState, failure: ProcessFailure, at: float) -> None:
    attempt = state.attempt
    if not attempt.failures:
        attempt.hang_before_failure = _hang_before(state, at)
        attempt.failed_at, attempt.failure_shown = at, False
    attempt.failures.append(failure)
    attempt.last_failed_at = at
    if failure.fatal or attempt.survivors_kept:
        _fail(state, at)


def _hang_before(state: JobState, at: float) -> Finding | None:
    attempt, hang = state.attempt, state.hang
    if not attempt.serves:
        return hang.finding if hang and hang.kind is not HangKind.STANDSTILL else None
    # A server's own watchdog winds its workers down first, which looks like progress.
    stall, ended_at = (attempt.stall, at) if attempt.stall else attempt.last_stall or (None, at)
    hang = stall.hang if stall and at - ended_at < _WINDING_DOWN else hang
    return hang.finding if hang else None


def _apply_action(state: JobState, action: events.Action, at: float, own: bool) -> None:
    attempt = state.attempt
    if isinstance(action, events.Prepare):
        _change_membership(state, action, own)
        _add_to_decision(state, action.note)
        _enter(state, Phase.PREPARING, at, own)
    elif isinstance(action, events.Start):
        _start(state, action, at, own)
        fold_training.start_attempt(state.training)
    elif isinstance(action, events.Begin):
        fold_training.begin(state, action)
    elif isinstance(action, events.TakeSnapshots) and own:
        fold_evidence.open_round(attempt, action, at)
    elif isinstance(action, events.CloseRound):
        fold_evidence.close_round(state, action, at)
    elif isinstance(action, events.DiagnoseFailures):
        earlier = attempt.diagnosis.root_cause
        attempt.diagnosis = FailureDiagnosis(action.number, at, attempt.evidence, True, earlier)
    elif isinstance(action, events.Stalled):
        _on_stall(state, action, at, own)
    elif isinstance(action, fold_profiles.SlowAction):
        fold_profiles.apply_action(state, action, at)
    elif isinstance(action, events.Resumed):
        _end_stall(attempt, at)
    elif isinstance(action, (events.Note, events.ExpectRestart)) and action.key:
        _remember(state, action.key)
    elif isinstance(action, events.NoteContact):
        for node in action.nodes:
            state.nodes[node].missed = action.missed
    elif isinstance(action, events.ShowFailure):
        attempt.failure_shown = True
        warn(state, action.finding)
        if attempt.launcher_restarted:
            _forget_failures(attempt)
    elif isinstance(action, events.FailAttempt):
        attempt.known_cause = action.finding
        _enter(state, Phase.FAILING, at)
    elif isinstance(action, events.KillRanks):
        attempt.known_cause, attempt.progress_at, attempt.waits = action.finding, at, {}
        attempt.check = replace(attempt.check, stands=False)
    elif isinstance(action, events.Exclude):
        _exclude(state, action, at, own)
    elif isinstance(action, events.Readmit) and action.node in state.nodes:
        _move(known := state.nodes[action.node], NodeState.CHECKING, own)
        known.reason, known.missed = None, False
    elif isinstance(action, events.Hold):
        state.held = True
    elif isinstance(action, events.Release):
        state.held, attempt.progress_at, attempt.movement_at = False, at, at
    elif isinstance(action, events.Restart):
        _restart(state, action, at, own)
    elif isinstance(action, events.Withdraw):
        state.node_0_withdrew = True
    elif isinstance(action, events.Finish):
        has_exited = state.nodes[state.here].state is NodeState.EXITED
        if own or action.status or has_exited or state.here not in state.active:
            _enter(state, Phase.FINISHED, at, own)
        else:
            # Node 0 gave up waiting for this node, whose own part is still to be judged.
            state.node_0_withdrew = True


def warn(state: JobState, finding: Finding) -> None:
    if len(state.warnings) < MOST_WARNINGS and finding not in state.warnings:
        state.warnings.append(finding)


def _remember(state: JobState, key: str) -> None:
    if len(state.said) >= MOST_SAID:
        state.said.clear()
    state.said.add(key)


def _change_membership(state: JobState, action: events.Prepare, own: bool) -> None:
    for number, node in action.late.items():
        state.nodes.setdefault(number, NodeRecord.of(node))
    state.newcomers = tuple(
        node for node in action.members if state.nodes[node].role is Role.SPARE or node in state.newcomers
    )
    first_rank = 0
    for number in action.members:
        known = state.nodes[number]
        if known.state is not NodeState.READY:
            _move(known, NodeState.READY, own)
        known.node = replace(known.node, first_rank=first_rank)
        first_rank += known.node.nproc
    state.members, state.most_members = action.members, max(state.most_members, len(action.members))
    state.preparation, state.prepared, state.replaceable = action.number, {}, action.replaceable


def _start(state: JobState, start: events.Start, at: float, own: bool) -> None:
    last = state.attempt
    state.attempt = AttemptRecord(
        start.attempt,
        at,
        tuple(map(state.hostname, state.members)),
        progress_at=at,
        movement_at=at,
        round=SnapshotRound(last.round.number),
        slow=SlowRankSearch(round=ProfileRound(last.slow.round.number + 1)),
        diagnosis=FailureDiagnosis(last.diagnosis.number),
    )
    state.ranks, state.worlds = {}, {}
    state.newcomers, state.restarts, state.recheck = (), start.restarts, False
    for node in state.active:
        _move(state.nodes[node], NodeState.LAUNCHING, own)
    _enter(state, Phase.RUNNING, at, own)


def _on_stall(state: JobState, action: events.Stalled, at: float, own: bool) -> None:
    stall, earlier = action.stall, state.attempt.stall
    # Each node has its own clock.
    since = stall.since if own else at - (stall.announced_at - stall.since)
    state.attempt.stall = replace(stall, since=earlier.since if earlier else since, announced_at=at)
    if action.note:
        _remember(state, action.key)
        warn(state, stall.hang.finding)


def _end_stall(attempt: AttemptRecord, at: float) -> None:
    if stall := attempt.stall:
        period = Period(round(stall.since, 1), round(at - stall.since, 1))
        attempt.past_stalls, attempt.stall = [*attempt.past_stalls[1 - MOST_STALLS :], period], None
        attempt.last_stall = stall, at


def _exclude(state: JobState, action: events.Exclude, at: float, own: bool) -> None:
    nodes = [node for node in action.nodes if node != NODE_0 and node in state.nodes]
    was_a_member = any(state.nodes[node].role is Role.ACTIVE for node in nodes)
    for node in nodes:
        _move(state.nodes[node], NodeState.LOST if action.lost else NodeState.EXCLUDED, own)
        state.nodes[node].reason = action.finding
    state.held &= state.here not in nodes
    warn(state, action.finding)
    if not was_a_member:
        return
    state.last_failure, state.last_status, state.recheck = action.finding, 1, True
    _add_to_decision(state, action.note)
    if state.phase is Phase.PREPARING:
        _enter(state, Phase.ASSEMBLING, at, own)


def _add_to_decision(state: JobState, note: str) -> None:
    if state.past and note:
        state.past[-1].add_to_decision(note)


def _restart(state: JobState, action: events.Restart, at: float, own: bool) -> None:
    attempt = state.attempt
    if state.past:
        _count_lost_time(state.past[-1], attempt.started_at)
    # An attempt that never trained was lost whole.
    idle_since = attempt.progress_at if attempt.has_trained else attempt.started_at
    past = PastAttempt(action.report.attempts[0], action.mark, idle_since)
    state.past = [*state.past[1 - MOST_ATTEMPTS :], past]
    if action.report.findings:
        state.last_failure, state.last_status = action.report.findings[0], action.status
        state.restarts += 1
        warn(state, state.last_failure)
    state.recheck = action.recheck
    attempt.stall, attempt.failures, attempt.diagnosis = None, [], FailureDiagnosis(attempt.diagnosis.number)
    for node in state.active:
        _move(state.nodes[node], NodeState.STOPPING, own)
    _enter(state, Phase.ASSEMBLING, at, own)


def _count_lost_time(past: PastAttempt, until: float) -> None:
    if past.idle_since is not None:
        past.entry = replace(past.entry, lost_seconds=round(max(until - past.idle_since, 0.0), 1))
        past.idle_since = None


def _forget_failures(attempt: AttemptRecord) -> None:
    if attempt.launcher_restarted:
        attempt.failures, attempt.known_cause, attempt.launcher_restarted = [], None, False
        attempt.diagnosis = FailureDiagnosis(attempt.diagnosis.number)


def _fail(state: JobState, at: float) -> None:
    if state.phase is Phase.RUNNING:
        _enter(state, Phase.FAILING, at)


# What node 0 has decided holds on every node, though that may not have heard of the steps before it.
# So only a node's `own` steps are checked against the tables.


def _move(known: NodeRecord, new: NodeState, own: bool = True) -> None:
    known.state = NODE.move(known.state, new) if own else new


def _enter(state: JobState, phase: Phase, at: float, own: bool = True) -> None:
    state.phase, state.phase_since = ATTEMPT.move(state.phase, phase) if own else phase, at
