"""The warning `slow-rank`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from rankup import causes
from rankup.job.profiles import Reason, SlowRank
from rankup.phrases import name_numbers, name_some
from rankup.report import Finding

CAUSE = "slow-rank"
_MOST_SENTENCES = 3


def warning(slow: Mapping[int, SlowRank], hosts: Mapping[int, str], on_gpu: bool) -> Finding:
    """Ranks that are slow for one reason share a sentence. The advice is for the most costly."""
    alike = defaultdict(list)
    for rank in sorted(slow, key=lambda rank: -slow[rank].cost):
        alike[slow[rank].reason].append(rank)
    sentences = [
        _sentence(ranks, slow[ranks[0]], [hosts[rank] for rank in sorted(ranks) if rank in hosts], on_gpu)
        for ranks in list(alike.values())[:_MOST_SENTENCES]
    ]
    return Finding(
        CAUSE,
        "likely" if on_gpu else "certain",
        " ".join(sentences),
        ranks=tuple(sorted(slow)),
        hosts=tuple(dict.fromkeys(hosts[rank] for rank in sorted(slow) if rank in hosts)),
        remedies=causes.advise(CAUSE, causes.Facts(variant=next(iter(alike)).value, under_rankup=True)),
    )


def recovered(ranks: list[int]) -> str:
    return f"{name_numbers('Rank', ranks)} {'is' if len(ranks) == 1 else 'are'} no longer slow."


def _sentence(ranks: list[int], worst: SlowRank, hosts: list[str], on_gpu: bool) -> str:
    who = name_numbers("Rank", ranks) + (f" on {name_some(hosts)}" if hosts else "")
    verb = "is" if len(ranks) == 1 else "are"
    # A GPU may have had work queued while its host was late.
    cost = f"{'up to' if on_gpu or len(ranks) > 1 else 'about'} {worst.cost:.0%}"
    return f"{who} {verb} slow, which costs the job {cost} of its time. {_where(worst)}"


def _where(slow: SlowRank) -> str:
    if slow.reason is Reason.GPU:
        return f"The GPU runs {slow.cost:.0%} slower than the others ({slow.detail})."
    if slow.reason is Reason.CPU:
        return "The extra time goes to waiting for a CPU."
    if slow.reason is Reason.GC:
        return "The extra time goes to Python's garbage collection."
    if slow.reason is Reason.LOADER:
        return f"The extra time goes to the data loader{f', in {slow.detail}' if slow.detail else ''}."
    return f"The extra time goes to {slow.detail}." if slow.detail else "The extra time is spread over its code."
