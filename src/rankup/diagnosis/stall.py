"""Why a job stands still: who waits for whom, from a snapshot of every rank.

A rank *waits* if it has an unfinished collective, or if its stack is in a distributed call. The
members of its group that have not issued that collective are *absent*. The absent ranks that wait
for nobody themselves are at fault. If there are none, the ranks either disagree on what to call, or
agree and are let down by the transport.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rankup.causes import Facts, advise
from rankup.diagnosis.snapshot import INIT, RENDEZVOUS, Snapshot
from rankup.logs.flight import DEFAULT_GROUP, Collective, users_frame
from rankup.phrases import name_numbers
from rankup.report import Confidence, Finding

_MOST_CLAUSES = 3


@dataclass(frozen=True)
class Stall:
    finding: Finding
    # The same each time the job stalls at the same line, whatever the step.
    place: str
    # Whether the job can never go on.
    hopeless: bool = False
    # False if every rank is in its own code.
    someone_waits: bool = True


def find_stall(snapshots: Sequence[Snapshot]) -> Stall | None:
    """Explain a job that makes no progress. None if no rank is left."""
    if all(snapshot.state in ("finished", "dead") for snapshot in snapshots):
        return None
    waiting = [each for each in snapshots if each.waits]
    if not waiting:
        return _standstill(snapshots)
    place = " ".join(sorted({_waits_at(each) or _call(each) for each in waiting}))
    by_rank = {snapshot.rank: snapshot for snapshot in snapshots}
    needed, perhaps_needed = _absent(waiting, by_rank)
    absent = needed | perhaps_needed
    at_fault = [by_rank[rank] for rank in sorted(absent & by_rank.keys()) if not by_rank[rank].waits]
    story = who_waits(waiting)

    # A process that ended before init_process_group may have been a helper of the real rank.
    gone = [each for each in at_fault if each.gone and each.joined]
    if dead := [each for each in gone if each.state == "dead"]:
        return Stall(_finding("peer-exited", "certain", f"{story}; {_whereabouts(dead)}", dead), place, True)
    # While a rank is still at work, the numbers that torch gives collectives are too weak a proof.
    at_work = [each for each in at_fault if not (each.gone and each.joined)]
    if mismatch := find_mismatch(snapshots, unfinished_only=True):
        return Stall(mismatch, place, hopeless=not at_work and absent <= by_rank.keys())
    if missed := [each for each in gone if each.rank in needed]:
        finding = _finding("collective-mismatch", "certain", f"{story}; {_whereabouts(missed)}", missed)
        return Stall(finding, place, hopeless=True)
    if at_work:
        late = [each for each in at_work if each.state == "stopped"] or at_work
        return Stall(_finding("rank-stalled", "certain", f"{story}; {_whereabouts(late)}", late), place)
    if gone:
        return Stall(_finding("collective-mismatch", "likely", f"{story}; {_whereabouts(gone)}", gone), place)
    if unseen := sorted(absent - by_rank.keys()):
        summary = f"{story}; nothing is known of {name_numbers('rank', unseen)}"
        return Stall(_finding("rank-missing", "likely", summary, [Snapshot(rank) for rank in unseen]), place)
    if absent or (len({_call(each) for each in waiting}) > 1 and not any(each.pending for each in waiting)):
        return _wait_for_each_other(waiting, story, place, proven=not perhaps_needed)
    return Stall(_transport(waiting, story), place)


def find_mismatch(snapshots: Sequence[Snapshot], unfinished_only: bool = False) -> Finding | None:
    """The earliest collective on which the ranks of a group disagree. The minority is at fault."""
    calls: defaultdict[tuple[int, tuple[str, str]], dict[int, Collective]] = defaultdict(dict)
    # Coalesced collectives share a number, and a snapshot may hold only some of them.
    coalesced = set()
    for snapshot in snapshots:
        for each in snapshot.collectives:
            if not each.point_to_point:
                if snapshot.rank in calls[each.number, each.lane]:
                    coalesced.add((each.number, each.lane))
                calls[each.number, each.lane][snapshot.rank] = each
    disputed = [
        calls[key]
        for key in sorted(calls.keys() - coalesced)
        if len({each.signature for each in calls[key].values()}) > 1
    ]
    if unfinished_only:
        stuck = {each.lane for call in disputed for each in call.values() if not each.done}
        disputed = [call for call in disputed if next(iter(call.values())).lane in stuck]
    if not disputed:
        return None

    sides: defaultdict[str, list[Snapshot]] = defaultdict(list)
    call = disputed[0]
    for snapshot in snapshots:
        if snapshot.rank in call:
            sides[call[snapshot.rank].signature].append(snapshot)
    # Between equal sides, the one that breaks the job's habit is at fault.
    habit = Counter(each.signature for snapshot in snapshots for each in snapshot.collectives if each.done)
    weight = {name: (len(side), habit[name], name != "barrier") for name, side in sides.items()}
    ordered = sorted(sides, key=weight.__getitem__)
    tied = weight[ordered[-1]] == weight[ordered[-2]]
    at_fault = [each for name in (ordered if tied else ordered[:-1]) for each in sides[name]]

    def what_it_called(snapshot: Snapshot, _: bool) -> str:
        collective = call[snapshot.rank]
        return f"called {collective.signature}{_at(collective.place or snapshot.place)}"

    first = next(iter(call.values()))
    clauses = _clauses([each for name in ordered for each in sides[name]], what_it_called, with_hosts=True)
    summary = f"the ranks disagree on collective #{first.number}{_in_group(first)}: {clauses}"
    return _finding("collective-mismatch", "certain", summary, at_fault)


def who_waits(snapshots: Iterable[Snapshot]) -> str:
    """As in "ranks 0, 2 wait in all_reduce #16 at train.py:41"; empty if none does."""
    return _clauses(
        [each for each in snapshots if each.waits],
        lambda each, many: f"wait{'' if many else 's'} in {_call(each)}{_at(_waits_at(each))}",
    )


def _absent(waiting: Sequence[Snapshot], by_rank: dict[int, Snapshot]) -> tuple[set[int], set[int]]:
    """The ranks that a collective is known to lack, and those that a call with unknown peers may lack."""
    world = range(max(max(each.world_size for each in waiting), max(by_rank) + 1))
    issued = {
        (snapshot.rank, each.lane): each.number
        for snapshot in by_rank.values()
        for each in snapshot.collectives
        if not each.point_to_point
    }
    idle = {rank for rank in world if rank not in by_rank or not by_rank[rank].waits}
    needed: set[int] = set()
    perhaps_needed = set() if all(each.pending for each in waiting) else set(idle)
    # One waiter for each collective is enough, which keeps this linear in the ranks.
    awaited = {(each.lane, each.number, each.point_to_point): s for s in waiting for each in s.pending}
    for (lane, number, point_to_point), snapshot in awaited.items():
        members_known = lane[0] == DEFAULT_GROUP or lane[0] in snapshot.groups
        for rank in snapshot.groups.get(lane[0], world):
            halted = rank not in by_rank or by_rank[rank].state in ("stopped", "dead")
            if halted or (rank in idle if point_to_point else issued.get((rank, lane), 0) < number):
                (needed if members_known and not point_to_point else perhaps_needed).add(rank)
    return needed, perhaps_needed


def _wait_for_each_other(waiting: Sequence[Snapshot], story: str, place: str, proven: bool) -> Stall:
    if any(each.blocked_in in (RENDEZVOUS, INIT) for each in waiting):
        return Stall(_transport(waiting, story), place)
    sides = defaultdict(list)
    for each in waiting:
        sides[_call(each)].append(each)
    largest = max(sides.values(), key=len)
    minority = [each for side in sides.values() if len(side) < len(largest) for each in side]
    # A rank with an asynchronous collective under way may yet issue the one that the others wait in.
    hopeless = proven and all(each.blocked_in for each in waiting) and any(each.pending for each in waiting)
    summary = f"the ranks wait for each other in different calls: {story}"
    confidence: Confidence = "certain" if hopeless else "likely"
    return Stall(_finding("collective-mismatch", confidence, summary, minority or waiting), place, hopeless)


def _transport(waiting: Sequence[Snapshot], story: str) -> Finding:
    stuck = next((each for snapshot in waiting for each in snapshot.pending), None)
    nothing_done = not any(each.done for snapshot in waiting for each in snapshot.collectives)
    if at_store := [each for each in waiting if each.blocked_in == RENDEZVOUS]:
        return _finding("master-unreachable", "likely", f"{story}: the store does not answer", at_store)
    if len({each.host for each in waiting}) > 1:
        cause = "peer-unreachable"
    else:
        cause = "p2p-hang" if stuck and stuck.backend == "nccl" and nothing_done else "collective-timeout"
    summary = f"{story}. Every rank has arrived, so the transport between them is at fault"
    return _finding(cause, "likely", summary, [], stuck.backend if stuck else "")


def _standstill(snapshots: Sequence[Snapshot]) -> Stall:
    present = [each for each in snapshots if each.state not in ("finished", "dead")]
    culprits = [each for each in present if each.state == "stopped"] or present
    finding = _finding("rank-stalled", "possible", _whereabouts(culprits), culprits)
    return Stall(finding, " ".join(sorted({each.place for each in present})), someone_waits=False)


def _whereabouts(snapshots: Sequence[Snapshot]) -> str:
    def describe(snapshot: Snapshot, many: bool) -> str:
        is_, has = ("are", "have") if many else ("is", "has")
        frame = users_frame(snapshot.frames)
        where = f"in `{frame.function}`, {frame.place}" if frame else ""
        if snapshot.gone:
            last = next((each for each in reversed(snapshot.collectives) if not each.point_to_point), None)
            ended = f"{has} died" if snapshot.state == "dead" else f"{has} finished the script"
            return ended + (f" after {last.operation} #{last.number}" if last else "")
        if snapshot.state == "stopped":
            return f"{is_} stopped by SIGSTOP or a debugger {where}".strip()
        if any(each.function == "_try_get_data" for each in snapshot.frames):
            return f"{is_} waiting for a DataLoader worker {where}"
        return f"{is_} {'importing, ' * snapshot.importing}{where or 'not in that call'}"

    return _clauses(snapshots, describe, with_hosts=True)


def _clauses(
    snapshots: Iterable[Snapshot], describe: Callable[[Snapshot, bool], str], with_hosts: bool = False
) -> str:
    """One clause for each set of ranks that `describe` finds alike, so that 1,000 ranks read like 3."""
    alike = defaultdict(list)
    for snapshot in snapshots:
        alike[describe(snapshot, False)].append(snapshot)
    sets = list(alike.values())
    clauses = []
    for members in sets[:_MOST_CLAUSES]:
        hosts = {each.host for each in members}
        on_host = f" on {members[0].host}" if with_hosts and len(hosts) == 1 and members[0].host else ""
        ranks = name_numbers("rank", (each.rank for each in members), most=4)
        clauses.append(f"{ranks}{on_host} {describe(members[0], len(members) > 1)}")
    if rest := sum(map(len, sets[_MOST_CLAUSES:])):
        clauses.append(f"{rest} more elsewhere")
    return "; ".join(clauses)


def _call(snapshot: Snapshot) -> str:
    if not snapshot.pending:
        return snapshot.blocked_in
    first = snapshot.pending[0]
    return f"{first.operation} #{first.number}{_in_group(first)}"


def _waits_at(snapshot: Snapshot) -> str:
    return (snapshot.pending[0].place if snapshot.pending else "") or snapshot.place


def _in_group(collective: Collective) -> str:
    return "" if collective.group == DEFAULT_GROUP else f" of group {collective.group[:12]}"


def _at(place: str) -> str:
    return f" at {place}" if place else ""


def _finding(
    cause: str, confidence: Confidence, summary: str, at_fault: Sequence[Snapshot], backend: str = ""
) -> Finding:
    return Finding(
        cause,
        confidence,
        f"{summary[0].upper()}{summary[1:]}.",
        ranks=tuple(sorted(each.rank for each in at_fault)),
        hosts=tuple(sorted({each.host for each in at_fault if each.host})),
        remedies=advise(cause, Facts(backend=backend)),
    )
