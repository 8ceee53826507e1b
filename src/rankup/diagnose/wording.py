"""The sentences of a hang. Ranks that are alike share a clause, so that 10,000 read like three."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from rankup.diagnose import activity
from rankup.diagnose.mismatch import Mismatch
from rankup.diagnose.waits import WaitGraph
from rankup.job.collectives import DEFAULT_GROUP, Collective
from rankup.job.stacks import Frame, users_frame
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers

_MOST_CLAUSES = 3
_HIDDEN = {"": "", "full_tensor": " inside full_tensor()", "checkpoint": " inside a distributed checkpoint"}


def named(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks, most=4)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}." if text else ""


def held_up_by(graph: WaitGraph, at_fault: Collection[int], why: str, why_first: bool = False) -> str:
    """The ranks at fault, who waits for them, `why` they do not come, and who waits behind."""
    culprits = set(at_fault)
    blocked = {wait for wait in graph.waits if not culprits.isdisjoint(wait.missing)}
    others = graph.pending.keys() - culprits
    direct = {rank for rank in others if graph.first.get(rank) in blocked} or others
    lead = f"{named(culprits)} {'hold' if len(culprits) > 1 else 'holds'} up the job"
    waiting = who_waits(graph, direct)
    story = (why, waiting) if why_first else ("; ".join(filter(None, (waiting, why))),)
    return " ".join(filter(None, (*map(sentence, (lead, *story)), behind(others - direct))))


def behind(ranks: Collection[int]) -> str:
    return sentence(f"{named(ranks)} {'are' if len(ranks) > 1 else 'is'} waiting behind") if ranks else ""


def who_waits(graph: WaitGraph, ranks: Iterable[int]) -> str:
    """As in "ranks 0, 2 wait in all_reduce #16 at train.py:41"; empty if there are none."""

    def describe(snapshot: RankSnapshot, many: bool) -> str:
        rank = snapshot.rank
        return f"{'wait' if many else 'waits'} in {waits_in(graph, rank)}{_at(waits_at(graph, rank))}"

    return _clauses([graph.job.ranks[rank] for rank in sorted(ranks)], describe)


def waits_in(graph: WaitGraph, rank: int) -> str:
    pending = graph.pending[rank]
    return name_call(pending[0], graph.job.ranks[rank]) if pending else graph.blocked_in[rank]


def waits_at(graph: WaitGraph, rank: int) -> str:
    pending = graph.pending[rank]
    return (pending[0].place if pending else "") or graph.job.ranks[rank].place


def name_call(call: Collective, snapshot: RankSnapshot) -> str:
    if call.state == "connecting":
        name = "the set-up of the communicator"
    elif call.sends_to and call.receives_from:
        name = f"send to {named(call.sends_to)} and recv from {named(call.receives_from)}"
    elif call.sends_to or call.receives_from:
        name = (
            f"send to {named(call.sends_to)}" if call.sends_to else f"recv from {named(call.receives_from)}"
        )
    else:
        name = f"{call.operation} #{call.number}" if call.number else call.operation
    return name + _of_group(call, snapshot) + _HIDDEN[call.hidden_in]


def disagreement(job: JobState, mismatch: Mismatch) -> str:
    def describe(snapshot: RankSnapshot, _: bool) -> str:
        call = mismatch.calls[snapshot.rank]
        return f"called {call.signature}{_HIDDEN[call.hidden_in]}{_at(call.place or snapshot.place)}"

    rank, call = next(iter(mismatch.calls.items()))
    clauses = _clauses([job.ranks[rank] for rank in mismatch.calls], describe, with_hosts=True)
    return sentence(
        f"the ranks disagree on collective #{call.number}{_of_group(call, job.ranks[rank])}: {clauses}"
    )


def left_behind(job: JobState, calls: dict[int, Collective], others_have: str) -> str:
    def describe(snapshot: RankSnapshot, many: bool) -> str:
        call = name_call(calls[snapshot.rank], snapshot)
        return f"{'have' if many else 'has'} not {others_have} {call}"

    clauses = _clauses([job.ranks[rank] for rank in sorted(calls)], describe, with_hosts=True)
    return f"{clauses}, though other members have: the GPU has stopped, or is stuck in a kernel"


def whereabouts(snapshots: Iterable[RankSnapshot]) -> str:
    return _clauses(snapshots, _whereabouts, with_hosts=True)


def _whereabouts(snapshot: RankSnapshot, many: bool) -> str:
    is_, has = ("are", "have") if many else ("is", "has")
    frames = snapshot.frames
    where = _in_function(frames)
    if snapshot.exited or snapshot.state == "exiting":
        last = next((each for each in reversed(snapshot.collectives) if each.number), None)
        ended = f"{has} died" if snapshot.state == "dead" else f"{has} finished the script"
        return ended + (f" after {last.operation} #{last.number}" if last else "")
    if snapshot.state == "stopped":
        return f"{is_} stopped by SIGSTOP or a debugger {where}".strip()
    if not frames:
        return f"{has} not made that call" if snapshot.answered else f"{'do' if many else 'does'} not answer"
    if snapshot.stance == "awaits":
        return f"{is_} waiting for the next request {where}".strip()
    if activity.in_debugger(frames):
        return f"{is_} at a debugger's prompt {where}"
    if activity.waits_for_loader(frames):
        worker = f", which is {_in_function(snapshot.worker_frames)}" if snapshot.worker_frames else ""
        return f"{is_} waiting for a DataLoader worker {where}{worker}"
    if activity.is_shutting_down(frames):
        return f"{is_} already in destroy_process_group at {snapshot.place}"
    return f"{is_} importing, {where}" if activity.is_importing(frames) else f"{is_} {where}"


def _in_function(frames: tuple[Frame, ...]) -> str:
    frame = users_frame(frames)
    return f"in `{frame.function}`, {frame.place}" if frame else ""


def _clauses(
    snapshots: Iterable[RankSnapshot], describe: Callable[[RankSnapshot, bool], str], with_hosts: bool = False
) -> str:
    alike = defaultdict(list)
    for snapshot in snapshots:
        alike[describe(snapshot, False)].append(snapshot)
    sets = list(alike.values())
    if len(sets) > _MOST_CLAUSES and not with_hosts:
        sets.sort(key=len, reverse=True)
    clauses = []
    for members in sets[:_MOST_CLAUSES]:
        hosts = {each.host for each in members}
        on_host = f" on {members[0].host}" if with_hosts and len(hosts) == 1 and members[0].host else ""
        ranks = named(each.rank for each in members)
        clauses.append(f"{ranks}{on_host} {describe(members[0], len(members) > 1)}")
    if rest := sum(map(len, sets[_MOST_CLAUSES:])):
        clauses.append(f"{rest} more elsewhere")
    return "; ".join(clauses)


def _of_group(call: Collective, snapshot: RankSnapshot) -> str:
    if call.group == DEFAULT_GROUP:
        return ""
    group = snapshot.groups.get(call.group)
    return f" of group {group.label if group and group.label else call.group[:12]}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""
