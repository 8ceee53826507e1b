"""The warning `slow-rank`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from rankup import causes
from rankup.cause_id import CauseId
from rankup.job.profiles import Reason, SlowRank
from rankup.phrases import name_numbers, name_some
from rankup.report import Finding

CAUSE = CauseId.SLOW_RANK


def warning(slow: Mapping[int, SlowRank]) -> Finding:
    """Ranks that are slow for one reason share a sentence. The advice is for the most costly."""
    alike: defaultdict[Reason, dict[int, SlowRank]] = defaultdict(dict)
    for rank in sorted(slow, key=lambda rank: -slow[rank].cost):
        alike[slow[rank].reason][rank] = slow[rank]
    return Finding(
        CAUSE,
        "likely" if any(each.on_gpu for each in slow.values()) else "certain",
        " ".join(map(_sentences, alike.values())),
        ranks=tuple(sorted(slow)),
        hosts=_hosts(slow),
        remedies=causes.advise(CAUSE, causes.Facts(variant=next(iter(alike)).value, under_rankup=True)),
    )


def recovered(ranks: Collection[int]) -> str:
    return f"{name_numbers('Rank', ranks)} {'is' if len(ranks) == 1 else 'are'} no longer slow."


def _hosts(slow: Mapping[int, SlowRank]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(slow[rank].host for rank in sorted(slow)))


def _sentences(slow: Mapping[int, SlowRank]) -> str:
    worst = max(slow.values(), key=lambda each: each.cost)
    who = f"{name_numbers('Rank', slow)} on {name_some(_hosts(slow))} {'is' if len(slow) == 1 else 'are'}"
    # A GPU may have had work queued while its host was late.
    cost = f"{'up to' if worst.on_gpu else 'about'} {worst.cost:.0%}"
    return f"{who} slow, which costs the job {cost} of its time. {_where(worst)}"


def _where(slow: SlowRank) -> str:
    if slow.reason is Reason.THROTTLED:
        return f"The GPU runs {slow.cost:.0%} slower than the others ({slow.detail})."
    if slow.reason is Reason.KERNELS:
        return f"The extra time goes to waiting for its own GPU, in {slow.detail}."
    if slow.reason is Reason.CPU:
        return "The extra time goes to waiting for a CPU."
    if slow.reason is Reason.GC:
        return "The extra time goes to Python's garbage collection."
    if slow.reason is Reason.LOADER:
        return f"The extra time goes to the data loader{f', in {slow.detail}' if slow.detail else ''}."
    return (
        f"The extra time goes to {slow.detail}." if slow.detail else "The extra time is spread over its code."
    )
