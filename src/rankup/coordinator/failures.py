"""From the processes that failed to the one failure that came first."""

from __future__ import annotations

import functools
import hashlib
import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from rankup import postmortem
from rankup.cause_id import CauseId
from rankup.causes import Facts, advise, is_symptom
from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.diagnose.mismatch import strays_by_stack
from rankup.job.failures import ProcessFailure, exit_status
from rankup.job.hang import HangKind
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding

# Reading a traceback takes milliseconds, and in a large job thousands of ranks echo the first.
_MOST_READ = 256
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def first_failure(failures: Sequence[ProcessFailure]) -> ProcessFailure | None:
    """The earliest failure that is no echo of another. `failures` are in order of arrival."""
    for index, failure in enumerate(failures):
        worth_reading = failure.is_own and (index < _MOST_READ or failure.how != "raised")
        if worth_reading and not is_symptom(describe(failure).cause):
            return failure
    return None


def fingerprint(failure: ProcessFailure) -> str:
    """The same for the same exception at the same place, whatever its message."""
    frames = re.findall(r'^  File ".*", line \d+', failure.traceback, re.MULTILINE)
    kind = _exception_line(failure.traceback).partition(":")[0] if failure.how == "raised" else failure.status
    return hashlib.sha256(repr((kind, frames)).encode(errors="replace")).hexdigest()[:16]


def root_cause(
    failures: Sequence[ProcessFailure], job: JobState, stall: Finding | None
) -> tuple[Finding, int]:
    """The root cause and the job's exit status. `stall` is why the job stood still before, if it did."""
    if first := first_failure(failures):
        finding = _with_fellows(first, failures)
        if finding.cause == CauseId.COLLECTIVE_MISMATCH:
            finding = _name_the_minority(finding, job)
        return finding, exit_status(first.status)
    first = min(failures, key=lambda failure: (failure.how != "vanished", failure.rank is None))
    finding = describe(first)
    if is_symptom(finding.cause):
        if better := find_mismatch(job) or stall or _waited_for(first, job):
            return replace(better, evidence=finding.evidence), exit_status(first.status)
        # The rank that noticed is not the one at fault.
        finding = replace(finding, ranks=(), hosts=())
    return finding, exit_status(first.status)


@functools.lru_cache(maxsize=4096)
def describe(failure: ProcessFailure) -> Finding:
    """What one failure shows on its own."""
    who = "The launcher" if failure.rank is None else f"Rank {failure.rank}"
    who += f" on {failure.host}"
    name = _signal_name(-failure.status)
    if failure.status == -signal.SIGKILL and failure.out_of_memory:
        return _finding(
            failure, CauseId.HOST_OOM, f"{who} was killed by the kernel, which ran out of memory."
        )
    if -failure.status in _FROM_OUTSIDE:
        return _finding(failure, CauseId.JOB_KILLED, f"{who} was killed by {name} from outside the job.")

    if failure.how == "raised":
        cause, summary = CauseId.USER_EXCEPTION, f"{who} raised {_exception_line(failure.traceback)}"
    elif failure.how == "vanished":
        cause, summary = CauseId.PROCESS_CRASHED, f"{who} ended without a word: it was killed, or crashed."
    elif failure.status < 0:
        cause, summary = CauseId.PROCESS_CRASHED, f"{who} died of {name}."
    else:
        cause = CauseId.INSUFFICIENT_EVIDENCE if failure.rank is None else CauseId.USER_EXCEPTION
        summary = f"{who} exited with status {failure.status}."
    own = _finding(failure, cause, summary)
    read = _read_logs(failure)
    if read is None or (read.cause == CauseId.INSUFFICIENT_EVIDENCE and failure.how != "raised"):
        return own
    if read.cause == own.cause and failure.rank is not None:
        return replace(own, evidence=read.evidence)
    ranks, hosts = (read.ranks, own.hosts) if failure.rank is None else (own.ranks, own.hosts)
    return replace(
        read, summary=f"{summary}\n{read.summary}", ranks=ranks, hosts=hosts, traceback=own.traceback
    )


def _read_logs(failure: ProcessFailure) -> Finding | None:
    logs = {excerpt.source: excerpt for excerpt in failure.logs if excerpt.text.strip()}
    try:
        texts = {name: each.text for name, each in logs.items()}
        findings = postmortem.explain_text(texts, under_rankup=True).findings
    except Exception:
        # There is no log, or it is not text. Nor may a fault in the reader cost the job its restarts.
        return None

    def in_the_whole_log(evidence: Evidence) -> Evidence:
        excerpt = logs.get(evidence.source)
        return replace(evidence, line=evidence.line + excerpt.first_line - 1) if excerpt else evidence

    if not findings:
        return None
    return replace(findings[0], evidence=tuple(map(in_the_whole_log, findings[0].evidence)))


def _with_fellows(first: ProcessFailure, failures: Sequence[ProcessFailure]) -> Finding:
    """Ranks that raised the very same exception are at fault together."""
    finding = describe(first)
    same = [each for each in failures if each.how == "raised" and each.traceback == first.traceback]
    others = sorted({each.rank for each in same if each.rank is not None} - set(finding.ranks))
    if not others:
        return finding
    return replace(
        finding,
        summary=f"{finding.summary}\nSo did {name_numbers('rank', others)}.",
        ranks=(*finding.ranks, *others),
        hosts=tuple(dict.fromkeys([*finding.hosts, *(each.host for each in same)])),
    )


def _name_the_minority(finding: Finding, job: JobState) -> Finding:
    """The rank that notices a mismatch need not be the one that caused it."""
    if mismatch := find_mismatch(job):
        return replace(mismatch, evidence=finding.evidence, traceback=finding.traceback)
    # Gloo aborts the rank that notices, and its record dies with it.
    ranks, hidden = strays_by_stack(job)
    if not ranks:
        return finding
    remedies = advise(finding.cause, Facts(variant=hidden, under_rankup=True)) if hidden else finding.remedies
    hosts = tuple(dict.fromkeys(job.ranks[rank].host for rank in ranks))
    return replace(finding, confidence="likely", ranks=tuple(ranks), hosts=hosts, remedies=remedies)


def _waited_for(witness: ProcessFailure, job: JobState) -> Finding | None:
    """Put the rank that gave up back in its last collective, and see who had not come."""

    def as_it_waited(snapshot: RankSnapshot) -> RankSnapshot:
        if snapshot.state != "dead" or not snapshot.collectives:
            return snapshot
        *before, last = snapshot.collectives
        return replace(snapshot, state="running", collectives=(*before, replace(last, state="scheduled")))

    hang = find_hang(JobState.of(map(as_it_waited, job.ranks.values()), job.blind_spots, live=True))
    # A rank that is merely behind explains a timeout, and not a closed connection.
    explains = {CauseId.COLLECTIVE_MISMATCH} | (
        {CauseId.RANK_STALLED} if describe(witness).cause != CauseId.PEER_EXITED else set()
    )
    return (
        hang.finding
        if hang and hang.kind is not HangKind.STANDSTILL and hang.finding.cause in explains
        else None
    )


def _finding(failure: ProcessFailure, cause: str, summary: str) -> Finding:
    variant = "hangup" if failure.status == -signal.SIGHUP else ""
    return Finding(
        cause,
        "likely" if failure.how == "vanished" or cause == CauseId.HOST_OOM else "certain",
        summary,
        ranks=() if failure.rank is None else (failure.rank,),
        hosts=(failure.host,),
        remedies=advise(cause, Facts(variant=variant, under_rankup=True)),
        traceback=failure.traceback,
    )


def _exception_line(traceback: str) -> str:
    """The first line that is not indented after the last frame."""
    after_frames = traceback.rpartition('\n  File "')[2].splitlines()
    message = next(
        (line for line in after_frames[1:] if line[:1].strip()), traceback.strip() or "an exception"
    )
    return message if len(message) <= 200 else f"{message[:200]}..."


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
