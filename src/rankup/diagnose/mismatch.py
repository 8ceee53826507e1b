"""Members of a group that issued different collectives at one number."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rankup.diagnose.minority import minority
from rankup.diagnose.waits import WaitGraph
from rankup.job.collectives import DEFAULT_GROUP, Collective, Group, Sequencer
from rankup.job.stacks import HiddenIn, hidden_in
from rankup.job.state import JobState, RankSnapshot


@dataclass(frozen=True)
class Mismatch:
    # What each rank called, the odd ones first.
    calls: dict[int, Collective]
    at_fault: list[int]


def first_mismatch(job: JobState) -> Mismatch | None:
    """The earliest on record, finished or not."""
    return _earliest(job.ranks.values())


def blocking_mismatch(graph: WaitGraph) -> tuple[Mismatch | None, set[int]]:
    """The earliest in a group whose members wait in one, and the ranks that stand in different calls."""
    ranks, found = graph.job.ranks, None
    for wait in graph.waits:
        call = wait.call
        if not call.number:
            continue
        standing = {rank: each for rank, each in wait.calls.items() if each.number == call.number}
        past = [each for rank in wait.past for each in ranks[rank].collectives if _same_slot(each, call)]
        proven = _differ(standing.values()) and not _alike_on_the_wire(standing.values())
        if proven or (found is None and _differ([*standing.values(), *past])):
            members = {*wait.calls, *wait.missing, *wait.past} & ranks.keys()
            found = _earliest([ranks[rank] for rank in sorted(members)], call.sequencer)
            if proven:
                return found, set(standing)
    return found, set()


def strays_by_stack(job: JobState) -> tuple[list[int], HiddenIn]:
    """For a mismatch that a backend has found and the records do not show: who strayed, and in what call."""
    hidden = {
        rank: call
        for rank, each in job.ranks.items()
        if (call := hidden_in(each.frames) or (each.collectives[-1].hidden_in if each.collectives else ""))
    }
    sides = {rank: rank in hidden for rank in job.ranks}
    if hidden and minority(sides, lambda is_hidden: (not is_hidden,)) == hidden.keys():
        return list(hidden), next(iter(hidden.values()))
    if len(job.ranks) != 2:
        return [], ""
    # One witness makes no majority, but shows whether its own call was one that it had made before.
    witnesses = [each for each in job.ranks.values() if len(each.collectives) > 1]
    if len(witnesses) != 1 or any(each.collectives for each in job.ranks.values() if each not in witnesses):
        return list(job.ranks), ""
    *before, last = witnesses[0].collectives
    usual = any((each.signature, each.place) == (last.signature, last.place) for each in before)
    return [rank for rank in job.ranks if (rank == witnesses[0].rank) != usual], ""


def _same_slot(one: Collective, other: Collective) -> bool:
    return one.number == other.number and one.sequencer == other.sequencer


def _differ(calls: Iterable[Collective]) -> bool:
    distinct = {(each.kind, each.tensors) for each in calls if each.kind}
    return len({kind for kind, _ in distinct}) > 1 or len({tensors for _, tensors in distinct} - {""}) > 1


def _alike_on_the_wire(calls: Iterable[Collective]) -> bool:
    """NCCL has no barrier. torch reduces one float in its place, so those two can complete each other."""
    return all(
        each.on_gpu and (each.kind, each.tensors) in (("barrier", ""), ("all_reduce", "1 float"))
        for each in calls
    )


def _earliest(snapshots: Iterable[RankSnapshot], only: Sequencer | None = None) -> Mismatch | None:
    slots: defaultdict[tuple[int, Sequencer, Group | None], dict[int, Collective]] = defaultdict(dict)
    for snapshot in snapshots:
        for each in snapshot.collectives:
            if each.number and each.kind and (only is None or only == (each.group, each.backend)):
                group = None if only or each.group == DEFAULT_GROUP else snapshot.groups.get(each.group)
                slots[each.number, (each.group, each.backend), group][snapshot.rank] = each
    habit: Counter[tuple[str, str]] = Counter()
    for _, calls in sorted(slots.items(), key=lambda slot: slot[0][:2]):
        finished = not any(each.pending for each in calls.values())
        if _differ(calls.values()) and not (finished and _alike_on_the_wire(calls.values())):
            return _blame_the_minority(calls, habit)
        habit.update({(each.kind, each.tensors) for each in calls.values()})
    return None


def _blame_the_minority(calls: dict[int, Collective], habit: Counter[tuple[str, str]]) -> Mismatch:
    """Between equal sides, the one that breaks the job's habit is at fault."""
    sides = {rank: (call.kind, call.tensors) for rank, call in calls.items()}
    in_plain_sight = {sides[rank] for rank, call in calls.items() if not call.hidden_in}
    odd = minority(sides, lambda side: (side in in_plain_sight, habit[side], side[0] != "barrier"))
    sizes = Counter(sides.values())
    ordered = sorted(calls, key=lambda rank: (rank not in odd, sizes[sides[rank]]))
    return Mismatch({rank: calls[rank] for rank in ordered}, ordered[: len(odd)] or ordered)
