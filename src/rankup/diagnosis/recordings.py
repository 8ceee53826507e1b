"""Compares the Flight Recorder dumps of a job's ranks."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from typing import Any

from rankup.causes import Facts, advise
from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.diagnose.progress import progress
from rankup.ingest.flight import read_record
from rankup.job.collectives import Sequencer
from rankup.job.hang import HangKind
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding, Report

_FINISHED_KEPT = 256  # for each rank


class Recordings:
    """The dumps of one job. A dump does not hold its rank: that is at the end of the file's name."""

    def __init__(self) -> None:
        self._snapshots: dict[int, RankSnapshot] = {}
        self._sources: dict[int, str] = {}

    def add(self, source: str, dump: dict[str, Any]) -> None:
        """Take in one rank's dump."""
        named = re.search(r"(?<!\d)(\d{1,6})\D*$", source.replace("\\", "/").rpartition("/")[2])
        rank = int(named[1]) if named else len(self._snapshots)
        record = read_record([dump], finished_kept=_FINISHED_KEPT)
        self._snapshots[rank] = RankSnapshot(
            rank,
            world_size=record.world_size,
            collectives=record.collectives,
            groups=record.groups,
            unrecorded=record.unrecorded,
        )
        self._sources[rank] = source

    def report(self) -> Report:
        """Who is at fault, if anyone."""
        job = JobState.of(self._snapshots.values())
        finding = _compare(job)
        if finding:
            shown = [
                rank for rank in dict.fromkeys([*finding.ranks[:2], *self._sources]) if rank in self._sources
            ]
            finding = dataclasses.replace(finding, evidence=tuple(map(self._evidence, shown[:4])))
        return Report(
            "explain",
            "failed" if finding else "ok",
            findings=(finding,) if finding else (),
            facts={"Flight Recorder dumps": name_numbers("rank", self._snapshots)},
            ranks=tuple(map(progress, job.ranks.values())),
        )

    def _evidence(self, rank: int) -> Evidence:
        snapshot = self._snapshots[rank]
        call = next(iter(snapshot.pending or snapshot.collectives[-1:]), None)
        if snapshot.unrecorded:
            told = "has a dump of a shape that rankup does not know"
        elif call:
            number = f"#{call.number}, " if call.number else ""
            told = f"{'has not finished' if call.pending else 'last issued'} {number}{call.signature}"
        else:
            told = "has no collective on record"
        return Evidence(self._sources[rank], 0, f"rank {rank} {told}")


def _compare(job: JobState) -> Finding | None:
    if mismatch := find_mismatch(job):
        return mismatch
    hang = find_hang(job)
    if hang and hang.kind is HangKind.STANDSTILL:
        hang = find_hang(_before_the_timeout(job))
    finding = hang.finding if hang and hang.kind is not HangKind.STANDSTILL else None
    if finding and finding.cause == "rank-stalled":
        return finding
    snapshots = job.ranks.values()
    if len(snapshots) * 2 <= max(2, job.world_size) or not any(each.collectives for each in snapshots):
        summary = "These dumps are of too few ranks, or hold too little, to compare. Give every rank's dump."
    elif not finding and (unread := [each.rank for each in snapshots if each.unrecorded]):
        summary = f"The dump of {name_numbers('rank', unread)} has a shape that rankup does not know."
    else:
        return finding
    remedies = advise("insufficient-evidence", Facts(variant="hang"))
    return Finding("insufficient-evidence", "certain", summary, remedies=remedies)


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
