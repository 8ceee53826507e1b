"""The part of `fold` that keeps the search for slow ranks, and each rank's waiting time."""

from __future__ import annotations

import itertools

from rankup.job import events
from rankup.job.profiles import ProfileRound, SlowRankSearch
from rankup.job.state import JobState
from rankup.report import Finding, Waiting

# A fast round is paid off in this many seconds, which bounds what they all cost.
ROUND_PRICE = 120.0
# In seconds, and in heartbeats.
_PACE_WINDOW, _PACE_MEMORY = 10.5, 60
_SLOWER = 0.93
# By how much two clocks may part from one heartbeat to the next.
_DRIFT = 1e-4
_MOST_SHARES, _MOST_STRETCHES, _FEWEST_STRETCHES, _MOST_WARNINGS = 100_000, 120, 8, 4

SlowAction = events.CollectProfiles | events.DiagnoseProfiles | events.WarnSlow | events.ClearSlow


def on_heartbeat(state: JobState, node: int, heartbeat: events.Heartbeat, at: float) -> None:
    search = state.attempt.slow
    # The heartbeat that was least delayed on its way tells the most about the node's clock.
    offset = at - heartbeat.clock
    search.offsets[node] = min(offset, search.offsets.get(node, offset) + _DRIFT)
    clock, begun = search.counts[-1] if search.counts else (0.0, 0)
    if node != state.here or heartbeat.begun == begun or heartbeat.clock <= clock:
        return
    if heartbeat.begun < begun:
        search.counts = []  # a group has gone, or the ranks have been restarted
    recent = [each for each in search.counts if each[0] > heartbeat.clock - _PACE_WINDOW]
    search.counts = [*recent, (heartbeat.clock, heartbeat.begun)]
    if search.usual_pace and (pace := search.pace()):
        if pace < _SLOWER * search.usual_pace:
            search.slower_beats += 1
        else:
            search.slower_beats = 0
            search.usual_pace += (pace - search.usual_pace) / _PACE_MEMORY


def on_profiles(search: SlowRankSearch, node: int, event: events.Profiles) -> None:
    if search.round.answers is not None and event.round == search.round.number and not search.round.is_closed:
        search.round.answers[node] = event.ranks


def apply_action(state: JobState, action: SlowAction, at: float) -> None:
    search = state.attempt.slow
    if isinstance(action, events.CollectProfiles):
        last = search.round
        since = max(last.asked_at, state.attempt.started_at)
        search.round = ProfileRound(action.round, since, at, last.then_fast, action.then_fast, {})
        if action.then_fast:
            _pay_for_round(search, at, price=ROUND_PRICE * thrift(state))
    elif isinstance(action, events.DiagnoseProfiles):
        search.round.is_closed = True
    elif isinstance(action, events.WarnSlow):
        search.announced = dict(action.slow)
        _warn(state, action.finding)
    else:
        search.announced = {rank: each for rank, each in search.announced.items() if rank not in action.ranks}


def thrift(state: JobState) -> float:
    """How much more rarely than a small job this one is profiled, so that node 0 keeps up."""
    return min(max(len(state.attempt.completed) / 1000, 1.0), 20.0)


def _pay_for_round(search: SlowRankSearch, at: float, price: float) -> None:
    search.paid_until = max(search.paid_until, at) + price
    if search.in_burst:
        search.burst_rounds += 1
    else:
        search.burst_rounds, search.burst_began = 1, at


def on_diagnosis(state: JobState, found: events.ProfilesDiagnosed) -> None:
    search = state.attempt.slow
    if found.round != search.round.number:
        return
    if search.round.was_fast:
        search.suspects = found.suspects
        if search.burst_rounds > 1:
            search.usual_pace, search.slower_beats = search.pace() or search.usual_pace, 0
    else:
        search.routine_suspects = found.suspects
    search.named, search.warning, search.round.answers = found.named, found.warning, None
    if found.waiting:
        state.waiting.append(found.waiting)
        most = min(max(_MOST_SHARES // len(found.waiting.shares), _FEWEST_STRETCHES), _MOST_STRETCHES)
        while len(state.waiting) > most:
            _merge_shortest(state.waiting)


def _merge_shortest(stretches: list[Waiting]) -> None:
    """The newest stays as it is, since it says how the job is now."""
    at = min(range(len(stretches) - 2), key=lambda at: stretches[at].seconds + stretches[at + 1].seconds)
    one, other = stretches[at : at + 2]
    weight = other.seconds / (one.seconds + other.seconds)
    shares = tuple(
        b if a is None else a if b is None else round(a + (b - a) * weight, 3)
        for a, b in itertools.zip_longest(one.shares, other.shares)
    )
    stretches[at : at + 2] = [Waiting(one.start, round(other.start + other.seconds - one.start, 1), shares)]


def _warn(state: JobState, finding: Finding) -> None:
    """It takes the place of those that it outdates, and these warnings never crowd out the others."""
    earlier = [each for each in state.warnings if each.cause == finding.cause]
    kept = [each for each in earlier if not set(each.ranks) <= set(finding.ranks)][1 - _MOST_WARNINGS :]
    state.warnings = [*(each for each in state.warnings if each not in earlier or each in kept), finding]
