"""Why a job stands still, from its wait-for graph.

The graph's sinks are the ranks at fault, and its cycles are deadlocks. The transport is suspected only when
every member has issued the same operation. Only two facts are fatal: a process that the others are blocked
on has exited, or members stand in different operations at one number of one group.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import islice

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.diagnose import activity, wording
from rankup.diagnose.cycles import deadlocked
from rankup.diagnose.minority import minority
from rankup.diagnose.mismatch import Mismatch, blocking_mismatch, first_mismatch
from rankup.diagnose.p2p import p2p_hang
from rankup.diagnose.waits import WaitGraph
from rankup.job.collectives import Collective
from rankup.job.hang import Hang, HangKind
from rankup.job.snapshots import kind_of
from rankup.job.stacks import hidden_in
from rankup.job.state import JobState, RankSnapshot
from rankup.report import Confidence, Finding

_LOWER: dict[Confidence, Confidence] = {"certain": "likely", "likely": "possible", "possible": "possible"}


def find_hang(job: JobState, min_wait: float = 0.0) -> Hang | None:
    """Explain a job that stands still. None if no rank is left.

    Where part of the job still moves, `min_wait` tells the waits that last from those of a moment.
    """
    if all(snapshot.exited for snapshot in job.ranks.values()):
        return None
    graph = WaitGraph(job, min_wait)
    if graph.pending:
        hang = _explain(graph)
        places = {wording.waits_at(graph, rank) or wording.waits_in(graph, rank) for rank in graph.pending}
    else:
        hang = _standstill(job)
        places = {each.place for each in job.ranks.values() if not each.exited}
    finding = hang.finding
    if not hang.fatal and (job.blind_spots or any(each.unrecorded for each in job.ranks.values())):
        finding = replace(finding, confidence=_LOWER[finding.confidence])
    return replace(hang, finding=finding, place=" ".join(sorted(places)))


def find_mismatch(job: JobState) -> Finding | None:
    """For a job that has failed: the earliest collective on which members disagree, finished or not."""
    mismatch = first_mismatch(job)
    return _disagreement(job, mismatch) if mismatch else None


def _explain(graph: WaitGraph) -> Hang:
    job, sinks = graph.job, graph.sinks()
    # Who is needed by a call with unknown members, or a member with no record, can only be guessed.
    guessed = not sinks
    if guessed:
        sinks = _suspects(graph)
    seen = [job.ranks[rank] for rank in sorted(sinks & job.ranks.keys())]
    # A process that ended before init_process_group may have been a helper of the real rank.
    exited = [each for each in seen if each.exited and each.joined]
    # While a rank that is waited for may yet come, nothing is proven.
    settled = len(exited) == len(sinks)

    if dead := [each for each in exited if each.state == "dead"]:
        # init_process_group needs every rank. Any other call with unknown members may not need this one.
        needed = not guessed or not {activity.RENDEZVOUS, activity.INIT}.isdisjoint(graph.blocked_in.values())
        fatal = needed and not all(map(graph.is_at_work, graph.pending))
        return Hang(HangKind.EXITED, _blame(graph, CauseId.PEER_EXITED, "certain", dead), fatal)
    mismatch, standing = blocking_mismatch(graph)
    if mismatch:
        fatal = bool(standing) and settled and not any(map(graph.is_at_work, standing))
        return Hang(HangKind.MISMATCH, _disagreement(job, mismatch), fatal, variant=_variant(mismatch))
    if stuck := _stuck_gpus(graph):
        return stuck
    ending = [each for each in seen if each.joined and _is_ending(each)]
    if late := [each for each in seen if not (each.joined and _is_ending(each))]:
        return _absent(graph, late, "likely" if guessed else "certain")
    if ending:
        fatal = settled and _blocked_on_collective_with(graph, sinks)
        finding = _blame(graph, CauseId.COLLECTIVE_MISMATCH, "certain" if fatal else "likely", ending)
        return Hang(HangKind.EXITED, finding, fatal)
    if sinks:
        summary = wording.held_up_by(graph, sinks, f"nothing is known of {wording.named(sinks)}")
        return Hang(HangKind.UNSEEN, _finding(job, CauseId.RANK_MISSING, "likely", summary, sinks))
    return _all_wait(graph)


def _suspects(graph: WaitGraph) -> set[int]:
    """Without a record, only a stack or an exit speaks against a rank."""
    ranks = graph.job.ranks
    suspects = graph.idle() if graph.vague else {rank for wait in graph.waits for rank in wait.unclear}
    return {
        rank
        for rank in suspects - graph.pending.keys()
        if not (each := ranks.get(rank)) or not each.unrecorded or each.frames or each.state != "running"
    }


def _is_ending(snapshot: RankSnapshot) -> bool:
    return snapshot.exited or snapshot.state == "exiting" or activity.is_shutting_down(snapshot.frames)


def _blocked_on_collective_with(graph: WaitGraph, ranks: set[int]) -> bool:
    """A rank may outlive an asynchronous call that nobody answers, and a message may outlive its sender."""
    return any(
        activity.is_blocked(graph.job.ranks[rank].frames)
        for wait in graph.waits
        if wait.call.number and wait.members_known and not ranks.isdisjoint(wait.missing)
        for rank in wait.calls
    )


def _absent(graph: WaitGraph, late: list[RankSnapshot], confidence: Confidence) -> Hang:
    # A rank that gives no answer may only be waiting for its GPU, in a call that holds the interpreter.
    late = (
        [each for each in late if each.state == "stopped"]
        or [each for each in late if each.answered or not activity.is_blocked(each.frames)]
        or late
    )
    variant = ""
    if all(activity.in_debugger(each.frames) for each in late):
        variant = "debugger"
    elif all(activity.waits_for_loader(each.frames) for each in late):
        variant = "loader"
    return Hang(HangKind.ABSENT, _blame(graph, CauseId.RANK_STALLED, confidence, late, variant))


def _stuck_gpus(graph: WaitGraph) -> Hang | None:
    on_gpus = [wait for wait in graph.waits if wait.call.on_gpu]
    calls: dict[int, Collective] = {}
    for wait in on_gpus:
        if wait.over_for_others:
            for rank, call in wait.calls.items():
                if rank not in calls or graph.first[rank] is wait:
                    calls[rank] = call
    others_have = "finished"
    if not calls:
        # Only with TORCH_NCCL_ENABLE_TIMING does torch record that a kernel has started.
        others_have = "started"
        for wait in on_gpus:
            if wait.all_arrived and any(call.state == "started" for call in wait.calls.values()):
                calls |= {rank: call for rank, call in wait.calls.items() if call.state == "scheduled"}
    if not calls:
        return None
    summary = wording.held_up_by(
        graph, calls, wording.left_behind(graph.job, calls, others_have), why_first=True
    )
    return Hang(
        HangKind.GPU_STUCK,
        _finding(graph.job, CauseId.RANK_STALLED, "likely", summary, calls, "gpu"),
        variant="gpu",
    )


def _all_wait(graph: WaitGraph) -> Hang:
    """No rank that is waited for is known to be elsewhere."""
    job = graph.job
    awaited = {rank for wait in graph.waits for rank in wait.missing if rank not in wait.calls}
    if at_work := [job.ranks[rank] for rank in sorted(awaited) if graph.is_at_work(rank)]:
        return _absent(graph, at_work, "likely")
    if complete := _complete(graph):
        return _transport(graph, complete)
    if cycle := deadlocked(graph):
        return _deadlock(graph, cycle)
    unclear = {rank for wait in graph.waits for rank in wait.unclear} - graph.pending.keys()
    if unclear := unclear or (graph.idle() if graph.vague else set()):
        why = f"the record of {wording.named(unclear)} cannot be read, so nobody can be named"
        summary = wording.sentence(f"{wording.who_waits(graph, graph.pending)}; {why}")
        return Hang(
            HangKind.CANNOT_TELL, _finding(job, CauseId.INSUFFICIENT_EVIDENCE, "likely", summary, (), "hang")
        )
    # Stacks alone are left.
    calls = {rank: wording.waits_in(graph, rank) for rank in graph.pending}
    distinct = set(calls.values())
    if len(distinct) == 1 or {activity.RENDEZVOUS, activity.INIT} & distinct:
        return _transport(graph, graph.pending.keys())
    return _deadlock(graph, minority(calls) or set(graph.pending))


def _complete(graph: WaitGraph) -> set[int]:
    """The ranks that stand in an operation which all its members have reached."""
    ranks = {rank for rank, wait in graph.first.items() if wait.all_arrived}
    return {
        rank
        for rank in ranks
        if ranks.issuperset((call := graph.pending[rank][0]).sends_to + call.receives_from)
    }


def _deadlock(graph: WaitGraph, ranks: set[int]) -> Hang:
    job = graph.job
    calls = {rank: graph.pending[rank][0] for rank in ranks if graph.pending[rank]}
    hidden = {
        rank: calls[rank].hidden_in if rank in calls else hidden_in(job.ranks[rank].frames) for rank in ranks
    }
    ranks = {rank for rank in ranks if hidden[rank]} or ranks
    variant: str = hidden[min(ranks)]
    directions = {(bool(call.sends_to), bool(call.receives_from)) for call in calls.values()}
    if len(calls) > 1 and directions in ({(True, False)}, {(False, True)}):
        variant = "send-first" if (True, False) in directions else "recv-first"
    awaited = {rank for wait in {graph.first.get(rank) for rank in ranks} if wait for rank in wait.missing}
    partners = (awaited or set(graph.pending)) - ranks
    story = "; ".join(filter(None, (wording.who_waits(graph, ranks), wording.who_waits(graph, partners))))
    summary = wording.sentence(f"the ranks wait for each other in different calls: {story}")
    summary = f"{summary} {wording.behind(graph.pending.keys() - ranks - partners)}".strip()
    return Hang(
        HangKind.DEADLOCK, _finding(job, CauseId.COLLECTIVE_MISMATCH, "likely", summary, ranks, variant)
    )


def _transport(graph: WaitGraph, ranks: Collection[int]) -> Hang:
    job, story = graph.job, wording.who_waits(graph, ranks)
    if at_store := [rank for rank in ranks if graph.blocked_in[rank] == activity.RENDEZVOUS]:
        summary = wording.sentence(f"{story}: the store does not answer")
        return Hang(
            HangKind.TRANSPORT, _finding(job, CauseId.MASTER_UNREACHABLE, "likely", summary, at_store)
        )
    stuck = next((graph.pending[rank][0] for rank in ranks if graph.pending[rank]), None)
    on_nccl = stuck is not None and stuck.backend.startswith("nccl")
    first_ever = not any(
        each.state == "completed" for rank in ranks for each in job.ranks[rank].collectives if each.on_gpu
    )
    first = bool(stuck and on_nccl and first_ever and stuck.number <= 1 and stuck.state != "connecting")
    one_host = len({job.ranks[rank].host for rank in ranks}) == 1
    if not one_host:
        cause = CauseId.PEER_UNREACHABLE
    elif p2p_hang((), in_first_collective=first, one_host=one_host):
        cause = CauseId.P2P_HANG
    else:
        cause = CauseId.COLLECTIVE_TIMEOUT
    setting_up = stuck is None or stuck.state == "connecting"
    suspect = "the transport between them is suspected"
    if stuck is None and all(job.ranks[rank].is_an_engines for rank in ranks):
        suspect += ", unless a GPU has stopped or is still computing"
    elif setting_up:
        suspect += ", though it may only be slow"
    elif stuck and stuck.on_gpu and stuck.state == "scheduled":
        suspect += ", unless a GPU has stopped or is still computing"
    summary = f"{wording.sentence(story)} Every rank has arrived, so {suspect}."
    summary = f"{summary} {wording.behind(graph.pending.keys() - set(ranks))}".strip()
    backend = "nccl" if on_nccl else stuck.backend if stuck else ""
    confidence: Confidence = "possible" if setting_up else "likely"
    return Hang(HangKind.TRANSPORT, _finding(job, cause, confidence, summary, (), backend=backend))


def _standstill(job: JobState) -> Hang:
    present = [each for each in job.ranks.values() if not each.exited]
    at_work = [each for each in present if each.stance != "awaits"]
    culprits = [each for each in present if each.state == "stopped"] or at_work or present
    summary = wording.sentence(wording.whereabouts(culprits))
    ranks = [each.rank for each in culprits]
    return Hang(HangKind.STANDSTILL, _finding(job, CauseId.RANK_STALLED, "possible", summary, ranks))


def _disagreement(job: JobState, mismatch: Mismatch) -> Finding:
    summary = wording.disagreement(job, mismatch)
    return _finding(
        job, CauseId.COLLECTIVE_MISMATCH, "certain", summary, mismatch.at_fault, _variant(mismatch)
    )


def _variant(mismatch: Mismatch) -> str:
    only_sizes = len({each.kind for each in mismatch.calls.values()}) == 1
    return mismatch.calls[mismatch.at_fault[0]].hidden_in or ("sizes" if only_sizes else "")


def _blame(
    graph: WaitGraph, cause: str, confidence: Confidence, culprits: list[RankSnapshot], variant: str = ""
) -> Finding:
    ranks = [each.rank for each in culprits]
    summary = wording.held_up_by(graph, ranks, wording.whereabouts(culprits))
    return _finding(graph.job, cause, confidence, summary, ranks, variant)


def _finding(
    job: JobState,
    cause: str,
    confidence: Confidence,
    summary: str,
    at_fault: Iterable[int],
    variant: str = "",
    backend: str = "",
) -> Finding:
    ranks = tuple(sorted(at_fault))
    hosts = {job.ranks[rank].host for rank in ranks if rank in job.ranks} - {""}
    engines = frozenset(kind_of(each.world) for each in islice(job.ranks.values(), 1) if each.is_an_engines)
    remedies = advise(
        cause, Facts(variant=variant, backend=backend, frameworks=engines, under_rankup=job.live)
    )
    return Finding(cause, confidence, summary, ranks, tuple(sorted(hosts)), remedies=remedies)
