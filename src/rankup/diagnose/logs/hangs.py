"""Hangs in logs: who was waited for when the watchdog fired, and what it means that a log just ends."""

from __future__ import annotations

import dataclasses

from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.diagnose.hangs import find_hang
from rankup.diagnose.logs.conclusions import Conclusion
from rankup.diagnose.logs.interfaces import leads_nowhere
from rankup.diagnose.p2p import p2p_hang
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.nccl import LazyStage
from rankup.ingest.quotes import Quote
from rankup.job.hang import HangKind
from rankup.job.snapshots import NcclStage
from rankup.job.state import JobState
from rankup.phrases import count, name_numbers
from rankup.report import Confidence

# With more kinds of its own output than this after NCCL's, the job has evidently moved on.
_MOST_LINES_AFTER = 2


def _p2p_hang(log: JobLog) -> Confidence | None:
    one_host = len(log.rank_hosts) > 1 and len(set(log.rank_hosts.values()) - {""}) == 1
    return p2p_hang(
        set(log.nccl.links.values()),
        in_first_collective=not log.progressed,
        one_host=one_host,
        channels=log.nccl.channels,
    )


def _are_few(suspects: int, among: int) -> bool:
    """A log may be an excerpt. Where many ranks are missing from it, that says nothing about them."""
    return 0 < suspects * 3 <= among


def who_was_waited_for(root: Conclusion, log: JobLog, job: JobState) -> Conclusion | None:
    """The hang analysis on the watchdog's lines. Silence counts for little there."""
    watchdog = log.watchdog
    on_record = JobState.of(each for each in job.ranks.values() if each.collectives)
    hang = find_hang(on_record) if watchdog.timeouts else None
    if not hang or hang.kind not in (HangKind.MISMATCH, HangKind.GPU_STUCK, HangKind.ABSENT, HangKind.UNSEEN):
        return None
    finding, waiting = hang.finding, len(watchdog.timeouts)
    few = _are_few(len(finding.ranks), waiting)
    # One rank can finish its part of a collective while the rest wait for a single GPU or link.
    in_doubt = hang.kind is HangKind.GPU_STUCK or (
        hang.kind is HangKind.ABSENT and finding.confidence != "certain"
    )
    cause, summary = finding.cause, finding.summary
    confidence: Confidence = "possible" if in_doubt and not few else "likely"
    if hang.kind is HangKind.UNSEEN:
        if not log.has_every_timeout or not (few or log.nccl.size == 2):
            return None
        # A communicator is made in its first collective, and completes only if every rank has come to that.
        has_come = any(each.stage >= NcclStage.READY for each in log.nccl.processes.values())
        if has_come and all(each.operation and each.number <= 1 for each in watchdog.timeouts.values()):
            return None
        cause, confidence = CauseId.RANK_STALLED, "possible"
        summary = (
            f"{count(waiting, 'rank')} timed out in a collective, and {name_numbers('rank', finding.ranks)} "
            "did not. A rank that reports no timeout never got there, unless its launcher ended it first."
        )
    elif in_doubt and not (few or len(finding.ranks) == 1):
        return None
    at_fault = set(finding.ranks)
    shown = [*finding.ranks[:2], next((rank for rank in watchdog.timeouts if rank not in at_fault), -1)]
    quotes = [] if hang.kind is HangKind.MISMATCH else root.quotes[:1]
    quotes += [quote for rank in shown if (quote := watchdog.quote(rank)) and quote not in quotes]
    hosts = {log.rank_hosts.get(rank, "") for rank in at_fault} - {""}
    facts = dataclasses.replace(root.facts, variant=hang.variant)
    return Conclusion(cause, confidence, summary, quotes, at_fault, hosts, facts)


def first_collective_hung(root: Conclusion, log: JobLog) -> Conclusion | None:
    """A timeout in the very first collective, over PCIe P2P, that no rank stayed out of."""
    timeouts = log.watchdog.timeouts.values()
    first = timeouts and all(each.operation and each.number <= 1 for each in timeouts)
    if root.cause != CauseId.COLLECTIVE_TIMEOUT or root.ranks or not first:
        return None
    if not log.nccl.first_p2p or _p2p_hang(log) != "likely":
        return None
    summary = (
        "NCCL linked the GPUs by P2P, and the very first collective timed out. ACS or the IOMMU does that."
    )
    return Conclusion(
        CauseId.P2P_HANG, "likely", summary, [*root.quotes[:1], log.nccl.first_p2p], facts=root.facts
    )


def silent_hang(log: JobLog, job: JobState) -> Conclusion | None:
    """What it means that the log ends where it does, if it ends before the job has done anything."""
    endings = [each for each in log.endings.values() if each.last_step or each.benchmark]
    if (
        log.progressed
        or not endings
        or any(each.stage == NcclStage.CLOSED for each in log.nccl.processes.values())
    ):
        return None
    connects_lazily = Facts(nccl_version=log.nccl.version).nccl_since(2, 22)
    lazy = {each.lazy for each in log.nccl.processes.values() if connects_lazily}
    if LazyStage.PAST_FIRST_COLLECTIVE in lazy:
        return None
    after = max(len(each.since) for each in endings)
    last = max(filter(None, (endings[-1].benchmark, endings[-1].last_step)), key=lambda quote: quote.position)
    stages = [each.stage for each in log.nccl.processes.values() if each.stage > NcclStage.STARTED]
    ready = stages.count(NcclStage.READY)
    if after > _MOST_LINES_AFTER and (ready or not stages):
        return None
    if LazyStage.CONNECTING in lazy and LazyStage.CONNECTED not in lazy and not after:
        return _unexplained(
            "The log ends while NCCL connects for the first collective, without an error.", last
        )
    # A healthy job's log that is cut here looks the same, so a mere possibility is no finding.
    if log.nccl.first_p2p and _p2p_hang(log) == "likely" and (ready or "Connected all" in last.line.body):
        summary = (
            "NCCL finished its set-up with GPUs linked by P2P, and then the log ends. If the job hung here, "
            "its first collective never returned, most likely because ACS or the IOMMU blocks P2P."
        )
        # Where the job's own output is in another file, it may have come later.
        elsewhere = any(each.spoke_at and not each.last_step for each in log.endings.values())
        sure = ready == len(stages) and not (after or elsewhere)
        return Conclusion(
            CauseId.P2P_HANG, "likely" if sure else "possible", summary, [last, log.nccl.first_p2p]
        )
    if any(each.benchmark for each in endings):
        if _p2p_hang(log) and len(set(log.rank_hosts.values()) - {""}) == 1:
            summary = (
                "The test printed no result. On one host, ACS or the IOMMU blocking P2P most often does that."
            )
            return Conclusion(CauseId.P2P_HANG, "possible", summary, [last])
        return _unexplained("The test printed no result, and no error.", last)
    if ready and not any(leads_nowhere(interface) for interface, _ in log.nccl.carriers.values()):
        return _left_behind(job, last) if log.has_every_start_up else None
    have_met = any(stage > NcclStage.MEETING_PEERS for stage in stages)
    absent = _never_came(job, last) if log.has_every_start_up and not have_met else None
    return absent or _unexplained("The log ends in the job's start-up, without an error.", last)


def while_loading(log: JobLog) -> Conclusion | None:
    """An engine that has never served, and whose log just ends as it reads its weights."""
    last = next((each.loading for each in log.endings.values() if each.loading), None)
    if not last or any(each.worked_at for each in log.endings.values()):
        return None
    summary = "The log ends while the engine loads its weights, without an error."
    facts = Facts(variant="loading")
    return Conclusion(CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, [last], facts=facts)


def _unexplained(summary: str, last: Quote) -> Conclusion:
    return Conclusion(CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, [last], facts=Facts(variant="hang"))


def _left_behind(job: JobState, last: Quote) -> Conclusion | None:
    """Every rank began NCCL's set-up, and a few did not finish it."""
    stages = {rank: each.nccl_stage for rank, each in job.ranks.items() if each.nccl_stage}
    behind = {rank for rank, stage in stages.items() if stage < NcclStage.READY}
    if len(stages) < job.world_size or not _are_few(len(behind), len(stages)):
        return None
    summary = f"The log ends, without an error, before {name_numbers('rank', behind)} finished NCCL's set-up."
    hosts = {job.ranks[rank].host for rank in behind} - {""}
    facts = Facts(variant="hang")
    return Conclusion(CauseId.INSUFFICIENT_EVIDENCE, "possible", summary, [last], behind, hosts, facts)


def _never_came(job: JobState, last: Quote) -> Conclusion | None:
    """Most ranks wait to meet a few that never began. The log must be of all hosts to show that."""
    came = {rank for rank, each in job.ranks.items() if each.nccl_stage is NcclStage.MEETING_PEERS}
    if not _are_few(job.world_size - len(came), job.world_size):
        return None
    absent = set(range(job.world_size)) - came
    summary = (
        f"The other ranks began NCCL's set-up and wait for {name_numbers('rank', absent)}, which never did."
    )
    facts = Facts(world_size=job.world_size)
    return Conclusion(CauseId.RANK_MISSING, "possible", summary, [last], absent, facts=facts)
