"""Hangs in logs: who was waited for when the watchdog fired, and what it means that a log just ends."""

from __future__ import annotations

import dataclasses

from rankup.causes import Facts
from rankup.diagnose.hangs import find_hang
from rankup.diagnosis.conclusions import Conclusion
from rankup.diagnosis.interfaces import leads_nowhere
from rankup.diagnosis.job import Job, Stage
from rankup.diagnosis.quotes import Quote
from rankup.job.hang import HangKind
from rankup.phrases import name_numbers

# PCIe gets a few channels, NVLink a dozen or more. It is over PCIe that ACS and the IOMMU break P2P.
_MOST_PCIE_CHANNELS = 8
# With more kinds of its own output than this after NCCL's, the job has evidently moved on.
_MOST_LINES_AFTER = 2


def _uses_pcie_p2p(job: Job) -> bool:
    transports = set(job.links.values())
    return (
        job.first_p2p is not None
        and job.channels <= _MOST_PCIE_CHANNELS
        and not any(each.startswith("NET") or each.endswith("/read") for each in transports)
    )


def who_was_waited_for(root: Conclusion, job: Job) -> Conclusion | None:
    """The hang analysis on the watchdog's lines. A log may be an excerpt, so silence counts for little."""
    watchdog = job.watchdog
    hang = find_hang(watchdog.job(job.size, job.rank_hosts)) if watchdog.timeouts else None
    if not hang or hang.kind not in (HangKind.MISMATCH, HangKind.GPU_STUCK, HangKind.ABSENT, HangKind.UNSEEN):
        return None
    finding, waiting = hang.finding, len(watchdog.timeouts)
    few = len(finding.ranks) * 3 <= waiting
    cause, summary = finding.cause, finding.summary
    if hang.kind is HangKind.UNSEEN:
        if job.partial or watchdog.overflowed or not (few or job.size == 2):
            return None
        cause = "rank-stalled"
        summary += " A rank that reports no timeout probably never got there."
    elif (
        hang.kind is HangKind.ABSENT
        and finding.confidence != "certain"
        and not (few or len(finding.ranks) == 1)
    ):
        return None
    at_fault = set(finding.ranks)
    shown = [*finding.ranks[:2], next((rank for rank in watchdog.timeouts if rank not in at_fault), -1)]
    quotes = [] if hang.kind is HangKind.MISMATCH else root.quotes[:1]
    quotes += [quote for rank in shown if (quote := watchdog.quote(rank)) and quote not in quotes]
    hosts = {job.rank_hosts.get(rank, "") for rank in at_fault} - {""}
    facts = dataclasses.replace(root.facts, variant=hang.variant)
    return Conclusion(cause, "likely", summary, quotes, at_fault, hosts, facts)


def first_collective_hung(root: Conclusion, job: Job) -> Conclusion | None:
    """A timeout in the very first collective, over PCIe P2P, that no rank stayed out of."""
    timeouts = job.watchdog.timeouts.values()
    first = timeouts and all(each.operation and each.number <= 1 for each in timeouts)
    if root.cause != "collective-timeout" or root.ranks or not first or job.progressed:
        return None
    if not job.first_p2p or not _uses_pcie_p2p(job):
        return None
    summary = (
        "NCCL linked the GPUs by P2P, and the very first collective timed out. ACS or the IOMMU does that."
    )
    return Conclusion("p2p-hang", "likely", summary, [*root.quotes[:1], job.first_p2p], facts=root.facts)


def silent_hang(job: Job) -> Conclusion | None:
    """What it means that the log ends where it does, if it ends before the job has done anything."""
    endings = [each for each in job.endings.values() if each.last_step or each.benchmark]
    if job.progressed or not endings or any(each.stage == Stage.CLOSED for each in job.processes.values()):
        return None
    after = max(len(each.since) for each in endings)
    last = max(filter(None, (endings[-1].benchmark, endings[-1].last_step)), key=lambda quote: quote.position)
    stages = [each.stage for each in job.processes.values() if each.stage > Stage.STARTED]
    ready = stages.count(Stage.READY)
    if after > _MOST_LINES_AFTER and (ready or not stages):
        return None
    if job.first_p2p and _uses_pcie_p2p(job) and (ready or "Connected all" in last.line.body):
        summary = (
            "NCCL finished its set-up with GPUs linked by P2P, and then the log ends. If the job hung here, "
            "its first collective never returned, most likely because ACS or the IOMMU blocks P2P."
        )
        sure = ready == len(stages) and not after
        return Conclusion("p2p-hang", "likely" if sure else "possible", summary, [last, job.first_p2p])
    if any(each.benchmark for each in endings):
        one_host = len(job.rank_hosts) > 1 and len(set(job.rank_hosts.values()) - {""}) == 1
        if one_host and (job.first_p2p or not job.links):
            summary = (
                "The test printed no result. On one host, ACS or the IOMMU blocking P2P most often does that."
            )
            return Conclusion("p2p-hang", "possible", summary, [last])
        return _unexplained("The test printed no result, and no error.", last)
    if ready and not any(leads_nowhere(interface) for interface, _ in job.carriers.values()):
        return _left_behind(job, last)
    return _never_came(job, last) or _unexplained(
        "The log ends in the job's start-up, without an error.", last
    )


def _unexplained(summary: str, last: Quote) -> Conclusion:
    return Conclusion("insufficient-evidence", "possible", summary, [last], facts=Facts(variant="hang"))


def _left_behind(job: Job, last: Quote) -> Conclusion | None:
    """Some ranks finished NCCL's set-up and others did not. An excerpt looks the same, so ask for much."""
    stages = {each.rank: each.stage for each in job.processes.values() if each.rank is not None}
    behind = {rank for rank, stage in stages.items() if stage < Stage.READY}
    if job.start_up_partial or not behind or len(stages) < job.size or len(behind) * 3 > len(stages):
        return None
    summary = f"The log ends, without an error, before {name_numbers('rank', behind)} finished NCCL's set-up."
    hosts = {job.rank_hosts.get(rank, "") for rank in behind} - {""}
    return Conclusion(
        "insufficient-evidence", "possible", summary, [last], behind, hosts, Facts(variant="hang")
    )


def _never_came(job: Job, last: Quote) -> Conclusion | None:
    """Most ranks wait to meet a few that never began. The log must be of all hosts to show that."""
    came = {each.rank for each in job.processes.values() if each.stage == Stage.MEETING_PEERS}
    if job.start_up_partial or any(each.stage > Stage.MEETING_PEERS for each in job.processes.values()):
        return None
    if not 0 < (job.size - len(came)) * 3 <= job.size:
        return None
    absent = {rank for rank in range(job.size) if rank not in came}
    summary = (
        f"The other ranks began NCCL's set-up and wait for {name_numbers('rank', absent)}, which never did."
    )
    return Conclusion("rank-missing", "possible", summary, [last], absent, facts=Facts(world_size=job.size))
