"""The slow part of the coordinator, which the agent runs beside its loop.

The policy asks for a diagnosis with an action, and the result comes back as an event, or never. So no
deadline waits for it, and a job's entries replay without it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from rankup.coordinator import contact, failures, slow_ranks
from rankup.diagnose.waits import WaitGraph
from rankup.diagnose.wording import who_waits
from rankup.job.attempts import RootCause
from rankup.job.events import (
    Action,
    CloseRound,
    DiagnoseFailures,
    DiagnoseProfiles,
    Diagnosis,
    FailuresDiagnosed,
    HangDiagnosed,
    ProfilesDiagnosed,
)
from rankup.job.hang import Hang, HangKind
from rankup.job.state import JobState
from rankup.report import Finding


@dataclass(frozen=True)
class DiagnosisTask:
    """`run` reads a copy of the state, so any thread may call it. If it raises, the event is `on_error`."""

    run: Callable[[], Diagnosis]
    on_error: Diagnosis


def task(action: Action, state: JobState, now: float) -> DiagnosisTask | None:
    """What `action` asks for, if anything. It has been folded into `state`."""
    if isinstance(action, CloseRound) and not action.missing:
        return DiagnosisTask(
            partial(_of_hang, _copy(state), now), HangDiagnosed(state.attempt.round.number, raised=True)
        )
    if isinstance(action, DiagnoseFailures):
        return DiagnosisTask(partial(_of_failures, _copy(state)), FailuresDiagnosed(action.number))
    if isinstance(action, DiagnoseProfiles):
        search = state.attempt.slow
        unchanged = ProfilesDiagnosed(search.round.number, {}, search.named, search.warning)
        return DiagnosisTask(partial(slow_ranks.diagnose, _copy(state), now), unchanged)
    return None


def _copy(state: JobState) -> JobState:
    """Of all that a diagnosis reads and the fold changes in place."""
    attempt = state.attempt
    asked = replace(attempt.round, nccl_logs=list(attempt.round.nccl_logs))
    slow = replace(attempt.slow, offsets=dict(attempt.slow.offsets), round=copy.copy(attempt.slow.round))
    return replace(
        state,
        nodes={number: copy.copy(each) for number, each in state.nodes.items()},
        attempt=replace(
            attempt, failures=list(attempt.failures), waits=dict(attempt.waits), round=asked, slow=slow
        ),
    )


def _of_failures(job: JobState) -> FailuresDiagnosed:
    attempt = job.attempt
    first = failures.first_failure(attempt.failures)
    # Ranks of different worlds have the same numbers, so the others' failures would only mislead.
    world = next((each.world for each in (first, *attempt.failures) if each and each.rank is not None), "")
    told = [each for each in attempt.failures if each.rank is None or each.world == world]
    finding, status = failures.root_cause(
        told, job.of_world(world), attempt.hang_before_failure, attempt.round.nccl_logs
    )
    found = RootCause(_in_world(finding, world, job), status)
    if first:
        found = replace(found, first=attempt.failures.index(first), fingerprint=failures.fingerprint(first))
    return FailuresDiagnosed(attempt.diagnosis.number, found)


def _of_hang(job: JobState, now: float) -> HangDiagnosed:
    asked = job.attempt.round
    hang = _lost_contact(job, now) or _worst_hang(job)
    if hang is None:
        return HangDiagnosed(asked.number)
    if asked.ras and asked.ras.ranks:
        # RAS counts what was launched, and cannot show that a rank is blocked in it.
        hang = replace(hang, fatal=False)
    calls = tuple(
        (rank, each.pending, each.frames)
        for rank, each in job.of_world(hang.world).ranks.items()
        if each.pending and (each.waited or 0) >= asked.min_wait
    )
    return HangDiagnosed(
        asked.number, hang, hash((hang.kind, hang.finding.ranks, hang.place, hang.fatal, calls))
    )


def _worst_hang(job: JobState) -> Hang | None:
    asked, hangs = job.attempt.round, []
    nodes, quoted = [job.nodes[each].node for each in job.members], asked.ras.lines if asked.ras else ()
    serving = {each.world for each in job.attempt.all_waits if each.serves}
    for name, world in job.busy_worlds.items():
        if hang := failures.stall(world, asked.min_wait, nodes, asked.nccl_logs, quoted):
            waits = hang.kind is not HangKind.STANDSTILL
            is_a_helper = any(each.owner == "rank" for each in world.ranks.values())
            # Whoever owns the ranks may have a use for the job without them, and an engine may get over it.
            fatal = hang.fatal and not any(each.owner or each.is_an_engines for each in world.ranks.values())
            # A trainer that waits for a server or a helper looks stalled too.
            is_awaited = (name in serving and not asked.min_wait) or (is_a_helper and waits)
            hang = replace(hang, finding=_in_world(hang.finding, name, job), fatal=fatal, world=name)
            hangs.append(((fatal, is_awaited, waits), hang))
    return max(hangs, key=lambda each: each[0])[1] if hangs else None


def _in_world(finding: Finding, world: str, job: JobState) -> Finding:
    if finding.world or world not in job.worlds:
        return finding
    return replace(finding, summary=f"In world {world}: {finding.summary}", world=world)


def _lost_contact(job: JobState, now: float) -> Hang | None:
    if not (silent := contact.silent(job, now)):
        return None
    finding, graph = contact.why_silent(job, silent), WaitGraph(job)
    if waiting := who_waits(graph, graph.pending):
        finding = replace(finding, summary=f"{finding.summary}\nMeanwhile {waiting}.")
    return Hang(HangKind.TRANSPORT, finding, place=f"lost {silent}")
