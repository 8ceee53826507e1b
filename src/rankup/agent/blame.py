"""From the processes that failed to the one failure that came first."""

from __future__ import annotations

import functools
import signal
from collections.abc import Sequence
from dataclasses import replace

from rankup import postmortem
from rankup.agent.messages import Casualty
from rankup.causes import Facts, advise
from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.diagnose.mismatch import strays_by_stack
from rankup.job.hang import HangKind
from rankup.job.state import JobState, RankSnapshot
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding

# A rank that reports one of these was waiting for another, which is the one to look for.
_SUFFERED = {"peer-exited", "collective-timeout"}
_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def is_failure(casualty: Casualty) -> bool:
    """Whether a casualty is known to have failed of itself."""
    # Launchers send SIGTERM to the survivors, and then fail themselves.
    cleared_up = casualty.how == "exited" and (casualty.rank is None or casualty.status == -signal.SIGTERM)
    return not cleared_up and casualty.how != "vanished"


def first_failure(casualties: Sequence[Casualty]) -> Casualty | None:
    """The earliest casualty that is no echo of another. `casualties` are in order of arrival."""
    for casualty in casualties:
        if is_failure(casualty) and describe(casualty).cause not in _SUFFERED:
            return casualty
    return None


def blame(casualties: Sequence[Casualty], job: JobState, stall: Finding | None) -> tuple[Finding, int]:
    """The root cause and the job's exit status. `stall` is why the job stood still before, if it did."""
    if first := first_failure(casualties):
        finding = _with_fellows(first, casualties)
        if finding.cause == "collective-mismatch":
            finding = _name_the_minority(finding, job)
        return finding, exit_status(first.status)
    first = min(casualties, key=lambda casualty: (casualty.how != "vanished", casualty.rank is None))
    finding = describe(first)
    if finding.cause in _SUFFERED:
        if better := find_mismatch(job) or stall or _waited_for(first, job):
            return replace(better, evidence=finding.evidence), exit_status(first.status)
        # The rank that noticed is not the one at fault.
        finding = replace(finding, ranks=(), hosts=())
    return finding, exit_status(first.status)


def exit_status(status: int) -> int:
    """As a shell reports it."""
    return 128 - status if status < 0 else status


@functools.lru_cache(maxsize=4096)
def describe(casualty: Casualty) -> Finding:
    """What one casualty shows on its own."""
    who = "The launcher" if casualty.rank is None else f"Rank {casualty.rank}"
    who += f" on {casualty.host}"
    name = _signal_name(-casualty.status)
    if casualty.how == "signalled":
        return _finding(casualty, "job-killed", f"rankup on {casualty.host} got {name}, and stopped the job.")
    if casualty.status == -signal.SIGKILL and casualty.out_of_memory:
        return _finding(casualty, "host-oom", f"{who} was killed by the kernel, which ran out of memory.")
    if -casualty.status in _FROM_OUTSIDE:
        return _finding(casualty, "job-killed", f"{who} was killed by {name} from outside the job.")

    if casualty.how == "raised":
        cause, summary = "user-exception", f"{who} raised {_exception_line(casualty.traceback)}"
    elif casualty.how == "vanished":
        cause, summary = "process-crashed", f"{who} ended without a word: it was killed, or crashed."
    elif casualty.status < 0:
        cause, summary = "process-crashed", f"{who} died of {name}."
    else:
        cause = "insufficient-evidence" if casualty.rank is None else "user-exception"
        summary = f"{who} exited with status {casualty.status}."
    own = _finding(casualty, cause, summary)
    read = _read_logs(casualty)
    if read is None or (read.cause == "insufficient-evidence" and casualty.how != "raised"):
        return own
    if read.cause == own.cause and casualty.rank is not None:
        return replace(own, evidence=read.evidence)
    ranks, hosts = (read.ranks, own.hosts) if casualty.rank is None else (own.ranks, own.hosts)
    return replace(
        read, summary=f"{summary}\n{read.summary}", ranks=ranks, hosts=hosts, traceback=own.traceback
    )


def _read_logs(casualty: Casualty) -> Finding | None:
    logs = {excerpt.source: excerpt for excerpt in casualty.logs if excerpt.text.strip()}
    try:
        findings = postmortem.explain_text({name: each.text for name, each in logs.items()}).findings
    except ValueError:
        # There is no log, or it is not text.
        return None

    def in_the_whole_log(evidence: Evidence) -> Evidence:
        excerpt = logs.get(evidence.source)
        return replace(evidence, line=evidence.line + excerpt.first_line - 1) if excerpt else evidence

    if not findings:
        return None
    # The log does not show that the job already runs under rankup.
    remedies = tuple(each for each in findings[0].remedies if "rankup run -- " not in each.command)
    return replace(
        findings[0], evidence=tuple(map(in_the_whole_log, findings[0].evidence)), remedies=remedies
    )


def _with_fellows(first: Casualty, casualties: Sequence[Casualty]) -> Finding:
    """Ranks that raised the very same exception are at fault together."""
    finding = describe(first)
    same = [each for each in casualties if each.how == "raised" and each.traceback == first.traceback]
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


def _waited_for(witness: Casualty, job: JobState) -> Finding | None:
    """Put the rank that gave up back in its last collective, and see who had not come."""

    def as_it_waited(snapshot: RankSnapshot) -> RankSnapshot:
        if snapshot.state != "dead" or not snapshot.collectives:
            return snapshot
        *before, last = snapshot.collectives
        return replace(snapshot, state="running", collectives=(*before, replace(last, state="scheduled")))

    hang = find_hang(JobState.of(map(as_it_waited, job.ranks.values()), job.blind_spots, live=True))
    # A rank that is merely behind explains a timeout, and not a closed connection.
    explains = {"collective-mismatch"} | (
        {"rank-stalled"} if describe(witness).cause != "peer-exited" else set()
    )
    return (
        hang.finding
        if hang and hang.kind is not HangKind.STANDSTILL and hang.finding.cause in explains
        else None
    )


def _finding(casualty: Casualty, cause: str, summary: str) -> Finding:
    variant = "hangup" if casualty.status == -signal.SIGHUP else ""
    return Finding(
        cause,
        "likely" if casualty.how == "vanished" or cause == "host-oom" else "certain",
        summary,
        ranks=() if casualty.rank is None else (casualty.rank,),
        hosts=(casualty.host,),
        remedies=advise(cause, Facts(variant=variant, under_rankup=True)),
        traceback=casualty.traceback,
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
