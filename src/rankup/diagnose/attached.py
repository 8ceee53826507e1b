"""The report on ranks that were seen from outside, on one host or on several together.

A snapshot's `waited` is 0 for a rank that moved, above 0 for one that waited for others all the while, and
None for one that stood elsewhere.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from rankup import records
from rankup.cause_id import CauseId
from rankup.diagnose import wording
from rankup.diagnose.hangs import find_hang
from rankup.diagnose.progress import group_stacks, progress
from rankup.errors import UsageError
from rankup.job.hang import HangKind
from rankup.job.snapshots import together
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding, Rank, Remedy, Report

MASTER_PORT = "master port"

_UNSEEN, _IDLE = "stacks not seen", "idle"
_ANY_WAIT = 0.001
_BLIND_SPOT = "A rank is seen from outside, and only for a few seconds."
_LOOK_LONGER = Remedy(
    "A step that is only slow looks the same for a while. Watch for longer than a step takes.",
    kind="confirm",
    command="rankup attach --seconds 60",
)
_LOOK_EVERYWHERE = Remedy(
    "Attach on every host of the job, and explain the reports together.",
    kind="confirm",
    command="rankup attach --report $(hostname).json    # on each host\nrankup explain *.json",
)


def is_well(snapshots: Collection[RankSnapshot]) -> bool:
    return _is_idle(snapshots) or _makes_progress(snapshots)


def _is_idle(snapshots: Collection[RankSnapshot]) -> bool:
    return together(each.stance for each in snapshots) == "awaits"


def _makes_progress(snapshots: Collection[RankSnapshot]) -> bool:
    held_up = any(each.waited or each.state == "stopped" for each in snapshots)
    return not held_up and any(each.waited == 0 for each in snapshots)


def conclude(snapshots: Iterable[RankSnapshot], evidence: tuple[Evidence, ...] = ()) -> Report:
    job = JobState.of(snapshots, [_BLIND_SPOT])
    seen = job.ranks.values()
    finding = None if is_well(seen) else _stall(job)
    facts = {_IDLE: "its ranks wait for requests"} if _is_idle(seen) else {}
    if unseen := [rank for rank in range(job.world_size) if not _was_seen(job.ranks.get(rank))]:
        facts[_UNSEEN] = name_numbers("rank", unseen)
    if finding:
        remedies = [
            each for each in finding.remedies if each.kind != "confirm" or "rankup run" not in each.command
        ]
        if unseen and not set(finding.ranks).difference(unseen):
            remedies.insert(0, _LOOK_EVERYWHERE)
        finding = replace(finding, evidence=evidence, remedies=(*remedies, _LOOK_LONGER))
    return Report(
        "attach",
        "failed" if finding else "ok",
        findings=(finding,) if finding else (),
        facts=facts,
        ranks=tuple(map(_rank, seen)),
        stacks=group_stacks(seen),
        snapshots=tuple(map(records.encode, seen)),
    )


def merge(reports: Sequence[Report]) -> list[Report]:
    """The reports, with those that `attach` wrote on the hosts of one job as one."""
    parts = [each for each in reports if each.snapshots]
    if len(parts) < 2:
        return list(reports)
    try:
        snapshots = records.decode(list[RankSnapshot], [each for part in parts for each in part.snapshots])
    except records.RecordError as error:
        raise UsageError(f"a report of `rankup attach` is damaged: {error}") from None
    ports = {part.facts[MASTER_PORT] for part in parts if MASTER_PORT in part.facts}
    if len(ports) > 1 or len({each.world_size for each in snapshots}) > 1:
        raise UsageError("the reports of `rankup attach` are of different jobs")
    ranks: dict[int, RankSnapshot] = {}
    for each in snapshots:
        other = ranks.get(each.rank)
        if other and _was_seen(other) and _was_seen(each) and other.host != each.host:
            raise UsageError(
                f"both {other.host} and {each.host} have a rank {each.rank}: give one job's reports"
            )
        if _was_seen(each) or not other:
            ranks[each.rank] = each
    evidence = next((each.evidence for part in parts for each in part.findings if each.evidence), ())
    whole = conclude(ranks.values(), evidence)
    facts = {
        name: value for part in parts for name, value in part.facts.items() if name not in (_UNSEEN, _IDLE)
    }
    whole = replace(
        whole,
        facts={**facts, **whole.facts},
        hosts=tuple({host.name: host for part in parts for host in part.hosts}.values()),
        warnings=tuple(each for part in parts for each in part.warnings),
    )
    return [whole, *(each for each in reports if not each.snapshots)]


def _was_seen(snapshot: RankSnapshot | None) -> bool:
    """On its own host, and not only in NCCL's counts."""
    return snapshot is not None and (bool(snapshot.frames) or snapshot.state != "running")


def _stall(job: JobState) -> Finding | None:
    hang = find_hang(job, _ANY_WAIT)
    if hang is None or hang.kind is not HangKind.UNSEEN:
        return hang.finding if hang else None
    # Under `run` a rank of which nothing is known is missing. Here it is only on another host.
    waiting = [each for each in job.ranks.values() if each.waited and each.frames]
    summary = (
        f"{wording.sentence(wording.whereabouts(waiting))} The rank that holds up the job is on another host."
    )
    return Finding(CauseId.INSUFFICIENT_EVIDENCE, "certain", summary.strip())


def _rank(snapshot: RankSnapshot) -> Rank:
    rank = progress(snapshot)
    if snapshot.collectives or snapshot.state != "running" or rank.step < 3:
        return rank
    # Without a record, nothing says that it has been through init.
    if snapshot.stance == "awaits":
        return replace(rank, phase="waiting for a request")
    if snapshot.waited is None:
        return replace(rank, phase="standing still")
    return replace(rank, phase="waiting" if snapshot.waited else "making progress", step=rank.step + 1)
