"""Compares the Flight Recorder dumps of a job's ranks."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from rankup.causes import Facts, advise
from rankup.diagnosis.snapshot import Snapshot
from rankup.diagnosis.stall import find_mismatch, find_stall
from rankup.logs.flight import read_collectives
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding, Report

_FINISHED_KEPT = 256  # for each rank; every unfinished collective is kept
_MOST_RANKS = 1 << 20


class Recordings:
    """The dumps of one job. A dump does not hold its rank: that is at the end of the file's name."""

    def __init__(self) -> None:
        self._snapshots: dict[int, Snapshot] = {}
        self._sources: dict[int, str] = {}

    def add(self, source: str, dump: dict[str, Any]) -> None:
        """Take in one rank's dump."""
        named = re.search(r"(?<!\d)(\d{1,6})\D*$", source.replace("\\", "/").rpartition("/")[2])
        rank = int(named[1]) if named else len(self._snapshots)
        every = read_collectives(dump)
        recent = len(every) - _FINISHED_KEPT
        kept = tuple(each for index, each in enumerate(every) if index >= recent or not each.done)
        groups = _groups(dump.get("pg_config"))
        world_size = max((max(ranks) + 1 for ranks in groups.values()), default=0)
        self._snapshots[rank] = Snapshot(rank, world_size=world_size, collectives=kept, groups=groups)
        self._sources[rank] = source

    def report(self) -> Report:
        """Who is at fault, if anyone."""
        snapshots = [self._snapshots[rank] for rank in sorted(self._snapshots)]
        finding = _compare(snapshots)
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
            ranks=tuple(each.progress() for each in snapshots),
        )

    def _evidence(self, rank: int) -> Evidence:
        snapshot = self._snapshots[rank]
        call = next(iter(snapshot.pending or snapshot.collectives[-1:]), None)
        state = "last issued" if not call or call.done else "has not finished"
        told = f"{state} #{call.number}, {call.signature}" if call else "recorded no collective"
        return Evidence(self._sources[rank], 0, f"rank {rank} {told}")


def _groups(config: Any) -> dict[str, tuple[int, ...]]:
    """Each group's members, which a dump gives as a list or as the text of one."""
    groups = {}
    for name, group in config.items() if isinstance(config, dict) else ():
        listed = str(group.get("ranks", "")) if isinstance(group, dict) else ""
        if ranks := tuple(rank for rank in map(int, re.findall(r"\d{1,7}", listed)) if rank < _MOST_RANKS):
            groups[str(name) or "0"] = ranks  # Gloo leaves the default group's name empty here
    return groups


def _compare(snapshots: list[Snapshot]) -> Finding | None:
    if mismatch := find_mismatch(snapshots):
        return mismatch
    stall = find_stall(snapshots)
    finding = stall.finding if stall and stall.someone_waits else _behind(snapshots)
    if finding and finding.cause == "rank-stalled":
        return finding
    size = max(2, *(each.world_size for each in snapshots))
    if len(snapshots) * 2 <= size or not any(each.collectives for each in snapshots):
        summary = "These dumps are of too few ranks, or hold too little, to compare. Give every rank's dump."
        remedies = advise("insufficient-evidence", Facts(variant="hang"))
        return Finding("insufficient-evidence", "certain", summary, remedies=remedies)
    return finding


def _behind(snapshots: list[Snapshot]) -> Finding | None:
    """Gloo marks a collective that timed out as finished, so only the counts show who never came."""
    latest: dict[str, dict[int, int]] = {}
    for snapshot in snapshots:
        for each in snapshot.collectives:
            if not each.point_to_point:
                latest.setdefault(each.group, {})[snapshot.rank] = each.number
    for numbers in latest.values():
        furthest = max(numbers.values())
        if behind := tuple(rank for rank, number in numbers.items() if number < furthest):
            summary = (
                f"The others issued collective #{furthest}, which {name_numbers('rank', behind)} never did."
            )
            return Finding("rank-stalled", "likely", summary, behind, remedies=advise("rank-stalled"))
    return None
