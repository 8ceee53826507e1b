"""From rounds of profiles to the ranks that keep the others waiting.

A rank is slow if two measures agree, round after round. It comes late to its collectives, and it spends
time at work that its peers do not. The first alone would blame a rank that is only held up by another, and
the second alone one that waits at a line where waiting cannot be recognised. Its cost is the smaller.
"""

from __future__ import annotations

import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rankup.diagnose.slow_arrivals import Lateness, lateness
from rankup.diagnose.slow_work import PLAUSIBLE, ExtraWork, add_up, extra_work
from rankup.job.profiles import Activity, RankProfile, Reason, SlowRank, Suspect

# Shares of the job's time: what a rank costs that is 10% slow, and what counts as late in one round.
FLOOR, LATE = 1 - 1 / 1.1, 0.05
LATE_ROUNDS, _LUMPY_ROUNDS, MOST_ROUNDS = 4, 6, 10
_MARGIN, _SURE, _NOISE = 200, 3.5, 0.001
_FEWEST_SAMPLES, _MOST_NEW, _MOST_SUSPECTS = 40, 256, 64
# The least lateness in seconds that can be told, with 30 samples a second and with one.
_CLOSE_RESOLUTION, _ROUTINE_RESOLUTION = 0.001, 0.1
# The CPU is the reason if waiting for it explains this much of the cost.
_STARVED = 0.6
_REASONS = {
    Activity.LOADER: Reason.LOADER,
    Activity.GC: Reason.GC,
    Activity.CODE: Reason.CODE,
    Activity.GPU: Reason.KERNELS,
}
Rounds = Sequence[Sequence[float]]


@dataclass(frozen=True)
class RoundOutcome:
    suspects: dict[int, Suspect]
    slow: dict[int, SlowRank]
    # The suspects that have turned out to cost next to nothing.
    cleared: frozenset[int] = frozenset()


def diagnose_round(
    profiles: Iterable[RankProfile],
    starts: Mapping[int, float],
    suspects: Mapping[int, Suspect],
    *,
    closely: bool,
    rounds: float = 0.0,
) -> RoundOutcome:
    """`starts` has the start of each profile, all on one clock. `rounds` is how many there were of late."""
    usable = {each.rank: each for each in profiles if each.samples >= _FEWEST_SAMPLES}
    groups = lateness(usable, starts, _CLOSE_RESOLUTION if closely else _ROUTINE_RESOLUTION)
    if not usable:
        return RoundOutcome(dict(suspects), {})
    worst = {rank: max(each, key=lambda late: late.lag) for rank, each in groups.items()}
    throttled = _throttled(usable)
    latest = heapq.nlargest(_MOST_NEW, worst, key=lambda rank: worst[rank].lag)
    # Until the recorders are read, a pipeline's stages pass for peers, and the thread may be the wrong one.
    informed = all(each.partners is not None for each in usable.values())
    moved = any(each.arrivals for each in usable.values())
    # Where every group has all the ranks, the latest rank's GPU has nobody to wait for.
    is_flat = all(
        not each.transfers and all(group.size >= len(usable) for group in each.arrivals)
        for each in usable.values()
    )

    tries = len(usable) * max(rounds / LATE_ROUNDS, 1.0) ** 2

    kept, slow, cleared, costs, extras = {}, {}, set(), {}, {}
    for rank in {*suspects, *throttled, *(rank for rank in latest if worst[rank].lag >= LATE)}:
        suspect = suspects.get(rank, Suspect())
        if rank in throttled:
            suspect = _with_throttling(suspect, usable[rank], throttled[rank])
        elif rank in worst:
            suspect = _with_round(suspect, usable[rank], groups[rank], usable)
        elif not moved:
            kept[rank], costs[rank] = suspect, 0.0
            continue
        else:
            continue  # It has no peers, or did not answer.
        extra = ExtraWork(1.0, 0.0) if suspect.throttled else extra_work(suspect, with_gpu=is_flat)
        lags = _telling_lags(suspect, extra)
        costs[rank], extras[rank] = _cost(lags, extra), extra
        # With a sample a second, frequent extra work of rank 0 looks like steady work.
        excused = rank == 0 and not closely and extra.is_code_of_its_own
        if (informed or suspect.throttled) and not excused and _is_proven(lags, extra, tries):
            slow[rank] = _explain(suspect, extra, costs[rank], usable[rank].on_gpu, closely)
        elif _is_open(lags, extra):
            kept[rank] = suspect
        elif costs[rank] < LATE:
            cleared.add(rank)
    # A slow stage makes its whole pipeline late, and the extra work of rank 0 would pass for the reason.
    another_is_late = any(cost >= LATE for rank, cost in costs.items() if rank)
    if 0 in slow and extras[0].is_code_of_its_own and usable[0].transfers and another_is_late:
        del slow[0]
    costly = {late.group for rank, cost in costs.items() if cost >= FLOOR for late in _late_in(groups, rank)}
    return RoundOutcome(
        {rank: kept[rank] for rank in sorted(kept, key=lambda rank: (-costs[rank], rank))[:_MOST_SUSPECTS]},
        {rank: slow[rank] for rank in sorted(slow) if not _is_held_up(groups.get(rank, ()), costly)},
        frozenset(cleared),
    )


def _throttled(profiles: Mapping[int, RankProfile]) -> dict[int, float]:
    """By rank, the share of the usual speed that its GPU has lost. No arrival on the host shows that."""
    clocks = {rank: each.gpu for rank, each in profiles.items() if each.gpu and each.gpu.speed > 0}
    usual = statistics.median_high([each.speed for each in clocks.values()] or [1.0])
    losses = {rank: 1 - each.speed / usual for rank, each in clocks.items() if each.throttled}
    return {rank: loss for rank, loss in losses.items() if loss >= LATE}


def _with_throttling(suspect: Suspect, profile: RankProfile, loss: float) -> Suspect:
    earlier = suspect.lags if suspect.throttled else ()
    return Suspect((*earlier, (round(loss, 3),)), throttled=profile.gpu.throttled if profile.gpu else "")


def _with_round(
    suspect: Suspect, own: RankProfile, groups: Sequence[Lateness], profiles: Mapping[int, RankProfile]
) -> Suspect:
    if suspect.throttled:
        return Suspect((*suspect.lags, (0.0,)), throttled=suspect.throttled)
    late = max(groups, key=lambda each: statistics.fmean(each.lags))
    peers = [profiles[rank] for rank in late.peers]
    theirs = [(peer.spent, own.samples / peer.samples / len(peers)) for peer in peers]
    starved = own.starved - statistics.fmean(peer.starved for peer in peers)
    return Suspect(
        lags=(*suspect.lags, late.lags),
        gross_lags=(*suspect.gross_lags, max(groups, key=lambda each: each.lag).gross_lags),
        samples=suspect.samples + own.samples,
        spent=add_up([(suspect.spent, 1.0), (own.spent, 1.0)]),
        peers_spent=add_up([(suspect.peers_spent, 1.0), *theirs]),
        starved=round(suspect.starved + starved * own.samples, 1),
    )


def _telling_lags(suspect: Suspect, extra: ExtraWork) -> Rounds:
    """A pause of rank 0's in the collector or the loader is not part of its extra work."""
    return suspect.gross_lags if extra.activity in (Activity.GC, Activity.LOADER) else suspect.lags


def _cost(lags: Rounds, extra: ExtraWork) -> float:
    return min(statistics.fmean(itertools.chain(*lags)), extra.share)


def _is_proven(lags: Rounds, extra: ExtraWork, tries: float) -> bool:
    means, parts = list(map(statistics.fmean, lags)), list(itertools.chain(*lags))
    if sum(lag >= LATE for lag in means) < LATE_ROUNDS or means[-1] < LATE or _cost(lags, extra) < FLOOR:
        return False
    # A delay that comes in lumps must last longer than a steady one.
    trims = (len(parts) // 5, 0) if len(lags) >= _LUMPY_ROUNDS else (len(parts) // 5,)
    # In standard errors: about the most that chance reaches in so many tries.
    sure = math.sqrt(2 * math.log(_MARGIN * tries))
    return max(_certainty(parts, trim) for trim in trims) >= sure and extra.share >= _SURE * extra.error


def _certainty(values: Sequence[float], trim: int) -> float:
    """That their mean is above 0, in standard errors of a normal distribution: Yuen's t-test.

    Without the `trim` values at either end, a neighbour's noise cannot hide a steady delay.
    """
    kept = sorted(values)[trim : len(values) - trim]
    spread = statistics.pstdev([kept[0]] * trim + kept + [kept[-1]] * trim) + _NOISE
    freedom = len(kept) - 1
    t = max(statistics.fmean(kept), 0.0) / spread * math.sqrt(len(kept) * freedom / len(values))
    return math.sqrt((freedom - 0.5) * math.log1p(t * t / freedom))


def _is_open(lags: Rounds, extra: ExtraWork) -> bool:
    """Whether more rounds may still prove it slow. One alone says too little."""
    parts = list(itertools.chain(*lags))
    lag_at_most = statistics.fmean(parts) + PLAUSIBLE * statistics.pstdev(parts) / math.sqrt(len(parts))
    return len(lags) == 1 or (len(lags) < MOST_ROUNDS and min(lag_at_most, extra.at_most) >= FLOOR)


def _explain(suspect: Suspect, extra: ExtraWork, cost: float, on_gpu: bool, closely: bool) -> SlowRank:
    if suspect.throttled:
        reason, detail = Reason.THROTTLED, suspect.throttled
    elif (
        extra.activity in (Activity.CODE, Activity.LOADER)
        and suspect.starved / suspect.samples >= _STARVED * cost
    ):
        reason, detail = Reason.CPU, ""
    else:
        reason, detail = _REASONS[extra.activity], extra.place
    return SlowRank(round(cost, 2), reason, detail, on_gpu, closely)


def _late_in(groups: Mapping[int, Sequence[Lateness]], rank: int) -> list[Lateness]:
    return [late for late in groups.get(rank, ()) if late.lag >= LATE]


def _is_held_up(groups: Sequence[Lateness], costly: set[str]) -> bool:
    """It is on time in a group where a slow rank is late, so its lateness elsewhere may be that rank's."""
    return any(late.lag < LATE and late.group in costly for late in groups)
