"""A live job's failures and stalls: `explain`'s engine reads the logs, and the snapshots add to that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.diagnose.hangs import find_hang, find_mismatch
from rankup.diagnose.logs.report import root_finding
from rankup.diagnose.logs.root_cause import is_echo
from rankup.diagnose.mismatch import strays_by_stack
from rankup.errors import UsageError
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import Observation
from rankup.ingest.phrases import shape
from rankup.job.failures import EXITS_LOG, Excerpt, ProcessFailure
from rankup.job.hang import Hang, HangKind
from rankup.job.snapshots import RankSnapshot
from rankup.job.spec import Node
from rankup.job.state import JobState
from rankup.phrases import name_numbers
from rankup.report import Evidence, Finding

_EXITS = f"{EXITS_LOG}.log"


@dataclass(frozen=True)
class _Kind:
    """Failures that differ only in their numbers. Of thousands of echoes, one is read."""

    shape: tuple[object, ...]
    sample: ProcessFailure = field(compare=False)

    @classmethod
    def of(cls, failure: ProcessFailure) -> _Kind:
        memory = (failure.out_of_memory, failure.maybe_out_of_memory)
        how = (failure.how, failure.status, *memory, failure.rank is None)
        # An excerpt from the middle of a log begins in the middle of a line.
        logs = (
            _lines(each.text)[each.first_line > 1 and each.text != failure.traceback :]
            for each in failure.logs
        )
        return cls((*how, *map(frozenset, logs)), failure)


def first_failure(failures: Iterable[ProcessFailure]) -> ProcessFailure | None:
    """The earliest failure that is no echo of another. `failures` are in order of arrival."""
    return next((each for each in failures if each.is_own and not is_echo(_alone(_Kind.of(each)))), None)


def root_cause(
    failures: Sequence[ProcessFailure], job: JobState, stall: Finding | None, nccl_logs: Sequence[Excerpt]
) -> tuple[Finding, ProcessFailure]:
    """The root cause, and the failure that shows it. `stall` is why the job stood still before, if it did."""
    first = first_failure(failures)
    seen = _alone(_Kind.of(first)) if first else None
    says_why = seen is not None and not causes.of(seen.cause).is_vague
    if seen and says_why and (seen.is_exit or causes.of(seen.cause).in_script):
        nccl_logs = ()  # the other ranks' warnings are echoes, and there may be thousands
    nodes = [job.nodes[member].node for member in job.members]
    finding, _ = _read([first] if first and says_why else _one_of_each_kind(failures), nodes, nccl_logs)
    blamed = [] if finding.pairs else [each for each in failures if each.rank in finding.ranks]
    shown = first if says_why else first_failure(blamed) or first
    shown = shown or min(blamed or failures, key=lambda each: (each.how != "vanished", each.rank is None))
    finding = _about(shown, finding)

    if causes.of(finding.cause).is_symptom:
        better = find_mismatch(job) or stall or _waited_for(finding, job)
        return replace(better, evidence=finding.evidence) if better else finding, shown
    if finding.cause == CauseId.COLLECTIVE_MISMATCH:
        return _name_the_minority(finding, job), shown
    return _with_same_exception(finding, shown, failures), shown


def stall(
    job: JobState,
    min_wait: float,
    nodes: Iterable[Node],
    nccl_logs: Sequence[Excerpt],
    ras_lines: Sequence[str],
) -> Hang | None:
    """Why a job stands still. NCCL may only log that a transfer failed, and then wait for ever."""
    hang = find_hang(job, min_wait)
    is_plain = hang is not None and hang.kind in (HangKind.EXITED, HangKind.MISMATCH)
    if nccl_logs and not is_plain and all(each.state != "stopped" for each in job.ranks.values()):
        read = root_finding(_log((), nodes, nccl_logs))
        if read and _holds_up(*read, hang):
            hang = Hang(HangKind.TRANSPORT, read[0], place=hang.place if hang else "")
    if hang and ras_lines:
        quoted = (Evidence("NCCL's RAS", 0, line) for line in ras_lines)
        hang = replace(hang, finding=replace(hang.finding, evidence=(*hang.finding.evidence, *quoted)))
    return hang


def _holds_up(finding: Finding, warning: Observation, hang: Hang | None) -> bool:
    """A warning that jobs can survive counts only where every rank has arrived."""
    if causes.of(finding.cause).is_vague or finding.confidence == "possible":
        return False
    return not warning.survived_by or (hang is not None and hang.kind is HangKind.TRANSPORT)


def _lines(text: str) -> list[bytes]:
    return shape(text.encode(errors="replace")).split(b"\n")


@functools.lru_cache(maxsize=1024)
def _alone(kind: _Kind) -> Observation:
    return _read([kind.sample])[1]


def _one_of_each_kind(failures: Iterable[ProcessFailure]) -> list[ProcessFailure]:
    """But all those that name a peer, since it takes every pair to find a common end."""
    chosen: dict[object, ProcessFailure] = {}
    for each in failures:
        kind = _Kind.of(each)
        chosen.setdefault(each if _alone(kind).rule.two_ends else kind, each)
    return list(chosen.values())


def _log(failures: Sequence[ProcessFailure], nodes: Iterable[Node], nccl_logs: Sequence[Excerpt]) -> JobLog:
    log = JobLog()
    log.read_excerpt(Excerpt(_EXITS, 1, "".join(each.log_line for each in failures)))
    # A launcher such as mpirun also passes on the lines of other hosts.
    own = [
        replace(excerpt, host="" if each.rank is None else each.host, rank=each.rank)
        for each in failures
        for excerpt in each.logs
    ]
    # A rank's NCCL log may come both with its failure and with a snapshot.
    sources = {(each.host, each.source) for each in own}
    for excerpt in (*own, *(each for each in nccl_logs if (each.host, each.source) not in sources)):
        # Output that cannot be read, such as one endless line, leaves the process's exit to go by.
        with contextlib.suppress(UsageError):
            log.read_excerpt(excerpt)
    for node in nodes:
        log.add_host(node.hostname, node.ranks, filter(None, (node.address, *node.addresses)))
    # Ray places ranks on hosts that are no nodes.
    for host, rank in (
        *((each.host, each.rank) for each in failures),
        *((each.host, each.rank) for each in nccl_logs),
    ):
        if host and rank is not None:
            log.add_host(host, [rank], ())
    return log


def _read(
    failures: Sequence[ProcessFailure], nodes: Iterable[Node] = (), nccl_logs: Sequence[Excerpt] = ()
) -> tuple[Finding, Observation]:
    found = root_finding(_log(failures, nodes, nccl_logs))
    assert found, "every exit is an observation"
    return found


def _about(failure: ProcessFailure, finding: Finding) -> Finding:
    """`finding`, led by what happened to the process."""
    evidence = tuple(each for each in finding.evidence if each.source != _EXITS)
    adds_nothing = not evidence or (finding.cause == CauseId.USER_EXCEPTION and failure.rank is not None)
    summary = failure.summary if adds_nothing else f"{failure.summary}\n{finding.summary}"
    finding = replace(
        finding, summary=summary, evidence=evidence, traceback=failure.traceback or finding.traceback
    )
    cause = causes.of(finding.cause)
    if finding.hosts or cause.is_symptom or not (cause.is_vague or failure.rank is None):
        return finding
    # With no reason known, the process that failed first is the only lead.
    return replace(
        finding, ranks=finding.ranks if failure.rank is None else (failure.rank,), hosts=(failure.host,)
    )


def _with_same_exception(
    finding: Finding, first: ProcessFailure, failures: Iterable[ProcessFailure]
) -> Finding:
    """Ranks that raised the same exception at the same place are at fault together."""
    if first.how != "raised" or first.rank not in finding.ranks or finding.pairs:
        return finding
    lines = _lines(first.traceback)
    same = [each for each in failures if each.how == "raised" and _lines(each.traceback) == lines]
    others = {each.rank for each in same if each.rank is not None} - {first.rank}
    if not others:
        return finding
    return replace(
        finding,
        summary=f"{finding.summary}\nSo did {name_numbers('rank', others)}.",
        ranks=tuple(sorted({*finding.ranks, *others})),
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


def _waited_for(echo: Finding, job: JobState) -> Finding | None:
    """Put the ranks that gave up back in their last collective, and see who had not come."""

    def as_it_waited(snapshot: RankSnapshot) -> RankSnapshot:
        if snapshot.state != "dead" or not snapshot.collectives:
            return snapshot
        *before, last = snapshot.collectives
        return replace(snapshot, state="running", collectives=(*before, replace(last, state="scheduled")))

    hang = find_hang(JobState.of(map(as_it_waited, job.ranks.values()), job.blind_spots, live=True))
    if not hang or hang.kind is HangKind.STANDSTILL:
        return None
    # A rank that is merely behind explains a timeout, and not a closed connection.
    is_behind = hang.finding.cause == CauseId.RANK_STALLED and echo.cause != CauseId.PEER_EXITED
    return hang.finding if is_behind or hang.finding.cause == CauseId.COLLECTIVE_MISMATCH else None
