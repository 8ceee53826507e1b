"""Compares the Flight Recorder dumps of a job's ranks."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.diagnose.progress import progress
from rankup.job.collectives import Sequencer
from rankup.job.hang import HangKind
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding, Report


def diagnose_dumps(job: JobState, sources: Mapping[int, str]) -> Report:
    """`sources` names each rank's dump."""
    finding = _compare(job)
    if finding:
        shown = [rank for rank in dict.fromkeys([*finding.ranks[:2], *sources]) if rank in sources]
        evidence = (Evidence(sources[rank], 0, _describe(job.ranks[rank])) for rank in shown[:4])
        finding = dataclasses.replace(finding, evidence=tuple(evidence))
    return Report(
        "explain",
        "failed" if finding else "ok",
        findings=(finding,) if finding else (),
        facts={"Flight Recorder dumps": name_numbers("rank", job.ranks)},
        ranks=tuple(map(progress, job.ranks.values())),
    )


def _describe(snapshot: RankSnapshot) -> str:
    call = next(iter(snapshot.pending or snapshot.collectives[-1:]), None)
    if snapshot.unrecorded:
        told = "has a dump of a shape that rankup does not know"
    elif call:
        number = f"#{call.number}, " if call.number else ""
        told = f"{'has not finished' if call.pending else 'last issued'} {number}{call.signature}"
    else:
        told = "has no collective on record"
    return f"rank {snapshot.rank} {told}"


def _compare(job: JobState) -> Finding | None:
    if mismatch := find_mismatch(job):
        return mismatch
    hang = find_hang(job)
    if hang and hang.kind is HangKind.STANDSTILL:
        hang = find_hang(_before_the_timeout(job))
    finding = hang.finding if hang and hang.kind is not HangKind.STANDSTILL else None
    if finding and finding.cause == CauseId.RANK_STALLED:
        return finding
    snapshots = job.ranks.values()
    if len(snapshots) * 2 <= max(2, job.world_size) or not any(each.collectives for each in snapshots):
        summary = "These dumps are of too few ranks, or hold too little, to compare. Give every rank's dump."
    elif not finding and (unread := [each.rank for each in snapshots if each.unrecorded]):
        summary = f"The dump of {name_numbers('rank', unread)} has a shape that rankup does not know."
    else:
        return finding
    remedies = advise(CauseId.INSUFFICIENT_EVIDENCE, Facts(variant="hang"))
    return Finding(CauseId.INSUFFICIENT_EVIDENCE, "certain", summary, remedies=remedies)


def _before_the_timeout(job: JobState) -> JobState:
    """Gloo marks a collective that timed out as finished. Reopen those that some member never issued."""
    numbers: defaultdict[Sequencer, set[int]] = defaultdict(set)
    for snapshot in job.ranks.values():
        for sequencer, last in snapshot.latest.items():
            numbers[sequencer].add(last.number)

    def reopened(snapshot: RankSnapshot) -> RankSnapshot:
        ahead = [last for key, last in snapshot.latest.items() if last.number > min(numbers[key]) > 0]
        calls = (
            dataclasses.replace(each, state="scheduled") if each in ahead else each
            for each in snapshot.collectives
        )
        return dataclasses.replace(snapshot, collectives=tuple(calls))

    return JobState.of(map(reopened, job.ranks.values()), blind_spots=["Which collectives timed out."])
