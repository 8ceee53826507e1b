"""When to search for slow ranks, and what to say of them. Nothing here ends or evicts anything.

Ranks sample themselves at their heartbeats all the time, which gives their waiting time and finds a slow
rank of a job with long steps. Fast sampling costs far more, so it comes in bursts: when the job starts to
train, when its pace changes, and now and then. One lasts two rounds, or as long as a rank is under suspicion.
"""

from __future__ import annotations

import msgspec

from rankup.diagnose import slow, slow_wording
from rankup.job.attempts import Phase
from rankup.job.events import (
    Action,
    ClearSlow,
    CollectProfiles,
    DiagnoseProfiles,
    ProfilesDiagnosed,
    WarnSlow,
)
from rankup.job.fold_profiles import ROUND_PRICE, thrift
from rankup.job.profiles import RankProfile, SlowRank, SlowRankSearch, Suspect
from rankup.job.state import JobState
from rankup.report import Waiting

FAST_ROUND = 4.0
_SHORTEST_ROUTINE, _ROUTINE, _BETWEEN_BURSTS, _ANSWER_PATIENCE = 60.0, 300.0, 900.0, 3.0
# How many fast rounds a job may owe when a burst begins.
_CREDIT = 24
# What counts as a change: of the job's pace, and of a slow rank's cost.
_FASTER, _OTHER_COST = 1.12, 0.15
# In heartbeats, a fall of the pace that is no passing noise.
_LASTING = 8
_FEWEST_SAMPLES = 8


def decide(state: JobState, now: float) -> Action | None:
    search = state.attempt.slow
    if state.phase is Phase.FAILING:
        return None
    if (answers := search.round.answers) is None:
        return _announce(search) or _collect(state, now)
    due = len(answers) >= len(state.active) or now - search.round.asked_at > _ANSWER_PATIENCE
    return DiagnoseProfiles() if due and not search.round.is_closed else None


def _announce(search: SlowRankSearch) -> Action | None:
    if gone := search.announced.keys() - search.named.keys():
        return ClearSlow(tuple(sorted(gone)), slow_wording.recovered(gone))
    if search.warning and search.named != search.announced:
        return WarnSlow(search.named, search.warning, search.warning.summary)
    return None


def _collect(state: JobState, now: float) -> CollectProfiles | None:
    search = state.attempt.slow
    # A server's ranks wait for requests, and those of several worlds for each other.
    if len(state.attempt.completed) < 2 or state.attempt.serves or len(state.attempt.worlds) > 1:
        return None
    lasted = now - max(search.round.asked_at, state.attempt.started_at)
    if search.round.then_fast:
        fast, due = False, lasted >= FAST_ROUND
    else:
        is_training = now - state.attempt.progress_at < FAST_ROUND / 2
        fast = is_training and (search.in_burst or _calls_for_a_burst(state, now))
        # A short job gets short rounds, since its last is never collected.
        routine = min(max((now - state.attempt.started_at) / 4, _SHORTEST_ROUTINE), _ROUTINE * thrift(state))
        due = fast or lasted >= routine
    suspicious = bool(search.suspects or search.routine_suspects)
    return CollectProfiles(search.round.number + 1, fast, read_recorders=suspicious) if due else None


def _calls_for_a_burst(state: JobState, now: float) -> bool:
    search = state.attempt.slow
    if not (pace := search.pace()):
        return False
    if not search.usual_pace or search.slower_beats >= _LASTING:
        return _owed(state, now) < _CREDIT
    pause = min(max(search.burst_began - state.attempt.started_at, _SHORTEST_ROUTINE), _BETWEEN_BURSTS)
    has_changed = search.slower_beats > 0 or pace > _FASTER * search.usual_pace
    # A job's usual unevenness must leave credit for a real change.
    return (has_changed or now - search.burst_began > pause * thrift(state)) and _owed(
        state, now
    ) < _CREDIT / 3


def _owed(state: JobState, now: float) -> float:
    """The fast rounds that have not been paid off yet."""
    return max(state.attempt.slow.paid_until - now, 0.0) / (ROUND_PRICE * thrift(state))


def diagnose(state: JobState, now: float) -> ProfilesDiagnosed:
    """Of the round that has been closed. It is slow, so the policy never calls it."""
    search = state.attempt.slow
    answers, fast = search.round.answers or {}, search.round.was_fast
    heard = [(node, each) for node, ranks in answers.items() if node in search.offsets for each in ranks]
    profiles = [each for _, each in heard]
    starts = {each.rank: each.start + search.offsets[node] for node, each in heard}
    ours = {rank for rank, each in search.named.items() if each.fast == fast}
    suspects = search.suspects if fast else search.routine_suspects
    if not fast or search.burst_rounds == 1:
        suspects = {**dict.fromkeys(ours, Suspect()), **suspects}
    outcome = slow.diagnose_round(profiles, starts, suspects, closely=fast, rounds=_owed(state, now))

    named = {rank: each for rank, each in search.named.items() if rank not in ours & outcome.cleared}
    nodes = {each.rank: node for node, each in heard}
    for rank, found in outcome.slow.items():
        if rank not in named or (rank in ours and _differs(named[rank], found)):
            named[rank] = msgspec.structs.replace(found, host=state.hostname(nodes[rank]))
    # In a noisy job somebody is always new under suspicion, and that alone must not keep a burst going.
    are_new = all(len(each.lags) == 1 for each in outcome.suspects.values())
    is_over = fast and search.burst_rounds >= (3 if are_new else 2 * slow.MOST_ROUNDS)
    suspects, warning = {} if is_over else outcome.suspects, slow_wording.warning(named) if named else None
    return ProfilesDiagnosed(search.round.number, suspects, named, warning, _waiting(search, profiles))


def _differs(before: SlowRank, now: SlowRank) -> bool:
    return now.reason is not before.reason or abs(now.cost - before.cost) >= _OTHER_COST


def _waiting(search: SlowRankSearch, profiles: list[RankProfile]) -> Waiting | None:
    shares = {each.rank: round(each.waiting, 2) for each in profiles if each.samples >= _FEWEST_SAMPLES}
    start, seconds = search.round.since, search.round.asked_at - search.round.since
    if not shares or seconds < 1:
        return None
    return Waiting(round(start, 1), round(seconds, 1), tuple(map(shares.get, range(max(shares) + 1))))
