"""A job's status, from its state and from where each node last saw its ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from rankup.diagnose import activity, slow_wording, wording
from rankup.diagnose.waits import WaitGraph
from rankup.job.attempts import Phase
from rankup.job.nodes import Role
from rankup.job.snapshots import RankSnapshot
from rankup.job.stacks import users_frame
from rankup.job.state import JobState
from rankup.live.status import JobStatus, NodeStatus, RankStatus, RunIdentity, RunState, WaitStatus
from rankup.phrases import count, name_numbers
from rankup.report import Finding

# A shorter wait is an ordinary step's.
_A_WAIT = 0.9
_AT_A_STANDSTILL = 5.0
_MOST_WAITS = 64


def run_state(state: JobState) -> RunState:
    if state.is_running:
        return "stalled" if state.attempt.stall else "running"
    return "restarting" if state.attempt.number else "starting"


def waiting_shares(state: JobState) -> dict[int, float]:
    """By rank, the share of its time that it has waited of late, in the running attempt."""
    latest = state.waiting[-1] if state.waiting else None
    if not latest or not state.is_running or latest.start + latest.seconds < state.attempt.started_at:
        return {}
    return {rank: share for rank, share in enumerate(latest.shares) if share is not None}


def locate(snapshot: RankSnapshot) -> RankStatus:
    """For a snapshot that has no more than a heartbeat tells."""
    frame, waited = users_frame(snapshot.frames), snapshot.waited or 0.0
    running = snapshot.state == "running"
    waits = running and snapshot.answered and waited >= _A_WAIT
    return RankStatus(
        snapshot.rank,
        snapshot.host,
        "unresponsive" if running and not snapshot.answered else snapshot.state,
        frame.function if frame else "",
        snapshot.place,
        waits_in=_waits_in(snapshot) if waits else "",
        waited=round(waited, 1) if waits else 0.0,
        world=snapshot.world,
    )


def overview(
    run: RunIdentity,
    state: JobState,
    now: float,
    located: Mapping[int, Sequence[RankStatus]],
    counted: Sequence[RankSnapshot] = (),
) -> JobStatus:
    """`located` has the ranks of each node that has answered, and `counted` those that RAS knows."""
    attempt, running = state.attempt, state.is_running
    reason, slow = _reason(state), attempt.slow.announced if running else {}
    ranks = _ranks(state, located, counted)
    waits: tuple[WaitStatus, ...] = ()
    if running and state.hang:
        world = state.hang.finding.world
        graph = WaitGraph(state.of_world(world), attempt.check.min_wait)
        ranks, waits = (
            [_as_diagnosed(each, graph) if each.world == world else each for each in ranks],
            _waits(graph),
        )
    node_ranks = {node: rank for rank, node in enumerate(state.members)}
    return JobStatus(
        run,
        run_state(state),
        seconds=round(now, 1),
        attempt=attempt.number,
        restarts=state.restarts,
        max_restarts=state.settings.max_restarts,
        collectives_per_second=_rate(state, now) if running else 0.0,
        seconds_since_progress=round(now - attempt.progress_at, 1),
        reason=reason,
        waits=waits,
        warnings=(slow_wording.warning(slow),) if slow else (),
        earlier=tuple(each for each in state.warnings if not _is_current(each, reason, slow)),
        notes=(*_before_the_start(state), *_lagging(state, counted), *state.blind_spots),
        nodes=tuple(
            NodeStatus(
                each.node.hostname,
                each.role.value,
                each.contact.value,
                node_ranks.get(node) if each.role is Role.ACTIVE else None,
            )
            for node, each in state.nodes.items()
        ),
        ranks=tuple(ranks),
        idle=running and attempt.is_idle,
    )


def _reason(state: JobState) -> Finding | None:
    if not state.is_running:
        return state.last_failure
    return (state.hang or state.attempt.stall.hang).finding if state.attempt.stall else None


def _is_current(warning: Finding, reason: Finding | None, slow: Collection[int]) -> bool:
    if warning.cause == slow_wording.CAUSE:
        return any(rank in slow for rank in warning.ranks)
    return reason is not None and (warning.cause, warning.ranks) == (reason.cause, reason.ranks)


def _rate(state: JobState, now: float) -> float:
    """Of this node's first rank, over the last seconds."""
    counts = state.attempt.slow.counts
    if len(counts) < 2 or now - state.attempt.progress_at > _AT_A_STANDSTILL:
        return 0.0
    (began, first), (ended, last) = counts[0], counts[-1]
    return round((last - first) / (ended - began), 2) if ended > began else 0.0


def _waits_in(snapshot: RankSnapshot) -> str:
    if call := activity.blocked_in(snapshot.frames):
        return call
    return (
        activity.result_awaited(snapshot.frames) if activity.synchronizes(snapshot.frames) else "a collective"
    )


def _ranks(
    state: JobState, located: Mapping[int, Sequence[RankStatus]], counted: Sequence[RankSnapshot]
) -> list[RankStatus]:
    # RAS has a rank that is ahead stand in the first collective that the slowest has not launched.
    by_ras = {each.rank: sum(call.number - call.pending for call in each.collectives) for each in counted}
    running, completed = state.is_running, {**state.attempt.completed, **by_ras}
    seen = [each for node in state.active if running for each in located.get(node, ())]
    seen = [
        replace(each, idle=True, waits_in="", waited=0.0) if each.world in state.attempt.idle else each
        for each in seen
    ]
    worlds = {each.world for each in seen}
    if len(worlds := worlds & state.attempt.worlds or worlds) > 1:
        return sorted(
            (each for each in seen if each.world in worlds), key=lambda each: (each.world, each.rank)
        )
    ranks = {each.rank: each for each in seen if each.world in worlds}
    for number in state.active:
        node, unseen = (
            state.nodes[number].node,
            "unknown" if running and number not in located else "starting",
        )
        for rank in node.ranks:
            if rank not in ranks:
                ranks[rank] = RankStatus(rank, node.hostname, unseen)
    shares = waiting_shares(state)
    return [
        replace(ranks[rank], collectives=completed.get(rank, 0), waiting_share=shares.get(rank), world="")
        for rank in sorted(ranks)
    ]


def _as_diagnosed(seen: RankStatus, graph: WaitGraph) -> RankStatus:
    """Snapshots know a rank's operations, and the stack of one that cannot answer."""
    snapshot = graph.job.ranks.get(seen.rank)
    if snapshot and seen.rank in graph.pending:
        call = wording.waits_in(graph, seen.rank)
        return replace(seen, waits_in=call, waited=max(seen.waited, round(snapshot.waited or 0.0, 1)))
    if snapshot and not snapshot.answered and (frame := users_frame(snapshot.frames)):
        return replace(seen, function=frame.function, place=frame.place)
    return seen


def _waits(graph: WaitGraph) -> tuple[WaitStatus, ...]:
    """Those with the most ranks."""
    waiting = defaultdict(list)
    for rank, wait in graph.first.items():
        waiting[wait].append(rank)
    largest = sorted(waiting.items(), key=lambda item: -len(item[1]))[:_MOST_WAITS]
    return tuple(
        WaitStatus(tuple(sorted(ranks)), wording.waits_in(graph, ranks[0]), tuple(sorted(wait.missing)))
        for wait, ranks in largest
    )


def _lagging(state: JobState, counted: Sequence[RankSnapshot]) -> tuple[str, ...]:
    """Before a stall is announced. While all stacks move, counts differ only for a moment."""
    behind = [each.rank for each in counted if not each.pending]
    if state.attempt.stall or not state.attempt.longest_still or not 0 < len(behind) < len(counted):
        return ()
    return (f"NCCL's RAS shows the other ranks ahead of {name_numbers('rank', behind)}.",)


def _before_the_start(state: JobState) -> tuple[str, ...]:
    if state.phase is Phase.PREPARING:
        return ("The nodes are being checked.",)
    if state.phase is not Phase.ASSEMBLING or not state.attempt.number:
        return ()
    if (lacking := state.settings.min_nodes - len(state.active)) > 0:
        return (f"The job waits for {count(lacking, 'more node')}.",)
    return ("The ranks of the last attempt are being stopped.",)
