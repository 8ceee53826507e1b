"""Puts the root cause, the other findings and what a log shows of the job into a report."""

from __future__ import annotations

import dataclasses

from rankup import causes
from rankup.cause_id import CauseId
from rankup.causes import Facts
from rankup.causes.catalogue.insufficient_evidence import CLEAN_UP
from rankup.causes.model import Weight
from rankup.diagnose.logs import circumstances, comparisons, hangs, root_cause, survival, unknown_errors
from rankup.diagnose.logs.conclusions import Conclusion, conclude
from rankup.diagnose.logs.ends import name_ends
from rankup.ingest.log import JobLog
from rankup.ingest.parsers.rules import Observation
from rankup.job.snapshots import NcclStage, RankSnapshot
from rankup.job.state import JobState
from rankup.phrases import name_numbers
from rankup.report import Finding, Host, Link, Noise, Rank, Report

LOGS_LACK = "The logs lack where each rank stood; the run's report.json has that."

_MOST_FINDINGS = 6
_MOST_NOISE = 20
_MOST_EDGES = 32
_PHASES = {
    NcclStage.STARTED: "started",
    NcclStage.CHOSE_NETWORK: "chose a network",
    NcclStage.MEETING_PEERS: "meeting the other ranks",
    NcclStage.CONNECTING: "connecting",
    NcclStage.READY: "NCCL ready",
    NcclStage.CLOSED: "NCCL closed",
}
# These break one link, and both its ends then fail to finish NCCL's set-up.
_LINK_CAUSES = (CauseId.P2P_LIMIT, CauseId.P2P_UNSUPPORTED)
_WENT_ON = "The log goes on with work long after that, so it may have ended only an earlier run or command."
_SAY_LITTLE = (CauseId.INSUFFICIENT_EVIDENCE, CauseId.JOB_KILLED)


def diagnose_log(log: JobLog, *, under_rankup: bool = False) -> Report:
    matches, job = log.matches, log.state()
    failed = survival.failures(matches, log)
    conclusions = _conclusions(
        log, job, failed, has_noise=any(each.weight == Weight.HARMLESS for each in matches)
    )
    warnings = _warnings(log)
    if survival.ended_well(failed, log) and not _divergence(log):
        warnings, conclusions = [*warnings, *conclusions[:_MOST_FINDINGS]], []
    broken = _broken_links(conclusions[0], log) if conclusions else set()
    return Report(
        command="explain",
        status="failed" if conclusions else "ok",
        findings=tuple(_finding(each, log, under_rankup) for each in conclusions[:_MOST_FINDINGS]),
        warnings=tuple(_finding(each, log, under_rankup) for each in warnings),
        noise=_noise(matches, failed, conclusions),
        facts=_facts(log),
        hosts=_hosts(log, conclusions),
        ranks=tuple(map(_progress, job.ranks.values())),
        links=tuple(
            Link(*ends, transport, ends in broken) for ends, transport in sorted(log.nccl.links.items())
        ),
    )


def root_finding(log: JobLog) -> tuple[Finding, Observation] | None:
    """The root cause in a live job's excerpts, and the observation that it rests on."""
    failed = survival.failures(log.matches, log)
    if not (roots := root_cause.roots(failed, log)):
        return None
    root = _refined(conclude(roots[0], failed, log), failed, log, log.state())
    return _finding(root, log, under_rankup=True), roots[0]


def _conclusions(
    log: JobLog, job: JobState, failed: list[Observation], *, has_noise: bool
) -> list[Conclusion]:
    conclusions = [conclude(root, failed, log) for root in root_cause.roots(failed, log)]
    conclusions = _with_silent_hang(conclusions, log, job)
    if (diverged := _divergence(log)) and CauseId.NON_FINITE not in (each.cause for each in conclusions):
        explains_the_end = not conclusions or conclusions[0].cause in _SAY_LITTLE
        conclusions.insert(0 if explains_the_end else len(conclusions), diverged)
    if conclusions:
        conclusions[0] = root = _refined(
            unknown_errors.before_the_exit(conclusions[0], failed, log), failed, log, job
        )
        if any(each.is_exit for each in failed) and not root.ranks:
            root.summary += f" {LOGS_LACK}"
        elif root.cause != CauseId.NON_FINITE and survival.work_went_on(failed, log):
            root.confidence, root.summary = "possible", f"{root.summary.rstrip('.')}. {_WENT_ON}"
    elif gave_up := unknown_errors.at_the_end(log):
        conclusions = [unknown_errors.by_its_words(gave_up, log)]
    elif cut_short := hangs.while_loading(log):
        conclusions = [cut_short]
    elif not log.recognised and not has_noise:
        summary = (
            "This does not look like the log of a distributed job, so it shows neither failure nor health."
        )
        no_log = Conclusion(
            CauseId.INSUFFICIENT_EVIDENCE, "certain", summary, [], facts=Facts(variant="no-log")
        )
        conclusions = [unknown_errors.by_its_words(no_log, log)]
    return conclusions


def _refined(root: Conclusion, failed: list[Observation], log: JobLog, job: JobState) -> Conclusion:
    root = comparisons.refine(name_ends(root, failed, log), log, job)
    root = circumstances.reconsider(circumstances.with_lead(root, failed, log), log)
    return hangs.first_collective_hung(root, log) or unknown_errors.by_its_words(root, log)


def _with_silent_hang(errors: list[Conclusion], log: JobLog, job: JobState) -> list[Conclusion]:
    """Where a run's log just ends, that is a finding unless an error of that run explains it.

    A stop from outside explains nothing. Nor does an error that ends a run before NCCL starts, since a run
    that set NCCL up was past it: the log then holds two runs, and each has its finding.
    """
    hang = hangs.silent_hang(log, job)
    if not hang or not errors:
        return [hang] if hang else errors
    if causes.of(hang.cause).is_vague and not hang.ranks:
        return errors
    if errors[0].facts.variant == "interrupted":
        return [hang]
    if errors[0].facts.variant == "scheduler":  # a time limit also cuts off a start-up that is only slow
        return (
            errors
            if causes.of(hang.cause).is_vague
            else [dataclasses.replace(hang, confidence="possible"), *errors]
        )
    set_nccl_up = any(each.stage > NcclStage.MEETING_PEERS for each in log.nccl.processes.values())
    # A script may start a server of its own at any time.
    at_launch = causes.of(errors[0].cause).at_launch and errors[0].facts.variant != "own-port"
    return [*errors, hang] if set_nccl_up and at_launch else errors


def _divergence(log: JobLog) -> Conclusion | None:
    if not (diverged := log.numerics.diverged()):
        return None
    value, streak = diverged
    summary = f"The {value} became NaN or infinite, and stayed so to the end of the log."
    return Conclusion(CauseId.NON_FINITE, "likely", summary, [streak.first, streak.last])


def _warnings(log: JobLog) -> list[Conclusion]:
    over_sockets = any(transport.startswith("NET/Socket") for transport in log.nccl.links.values())
    for host, interface in log.nccl.interfaces.items():
        if over_sockets and interface.name.startswith("ib"):
            summary = (
                f"NCCL sends through TCP sockets, although {interface.name} shows that there is InfiniBand."
            )
            return [Conclusion(CauseId.SLOW_TRANSPORT, "likely", summary, [interface.quote], hosts={host})]
    return []


def _broken_links(root: Conclusion, log: JobLog) -> set[tuple[int, int]]:
    if root.cause not in _LINK_CAUSES:
        return set()
    ready = {each.rank for each in log.nccl.processes.values() if each.stage >= NcclStage.READY}
    broken = {
        (source, target)
        for (source, target), transport in log.nccl.links.items()
        if ready and source in root.ranks and target not in ready and transport.startswith("P2P")
    }
    if broken:
        root.ranks |= {target for _, target in broken}
        source, target = min(broken)
        root.summary += f" The link from rank {source} to rank {target} failed."
    return broken


def _finding(conclusion: Conclusion, log: JobLog, under_rankup: bool) -> Finding:
    facts = dataclasses.replace(circumstances.facts_for(conclusion, log), under_rankup=under_rankup)
    return Finding(
        cause=conclusion.cause,
        confidence=conclusion.confidence,
        summary=conclusion.summary,
        ranks=tuple(sorted(conclusion.ranks)),
        hosts=tuple(sorted(conclusion.hosts)),
        evidence=tuple(quote.evidence() for quote in conclusion.quotes),
        remedies=causes.advise(conclusion.cause, facts),
        traceback=conclusion.traceback,
        pairs=tuple(conclusion.pairs),
    )


def _noise(
    matches: list[Observation], failed: list[Observation], conclusions: list[Conclusion]
) -> tuple[Noise, ...]:
    """The alarming lines that can be ignored: harmless ones, survived ones and echoes."""
    standing = {id(each) for each in failed}
    named = {each.cause for each in conclusions}
    quoted = {id(quote) for each in conclusions for quote in each.quotes}
    by_rule: dict[tuple[str, str], Noise] = {}
    for each in matches:
        if each.is_exit:
            continue
        if each.weight == Weight.HARMLESS:
            reason = each.rule.says
        elif id(each) not in standing and (each.ever_survived or (each.survived_by and not conclusions)):
            reason = "The job went on after this."
        elif each.cause not in named and each.weight in (Weight.ECHO, Weight.SYMPTOM):
            reason = "An echo: this follows from the first failure."
        elif each.cause not in named and each.rule is CLEAN_UP:
            reason = "The launcher is ending the other ranks after one failed. It is not the cause."
        else:
            continue
        if seen := by_rule.get((each.rule.name, reason)):
            by_rule[each.rule.name, reason] = dataclasses.replace(seen, count=seen.count + each.count)
        elif id(each.first) not in quoted and not each.is_source_code:
            quoted.add(id(each.first))
            by_rule[each.rule.name, reason] = Noise(each.first.evidence(), reason, each.count)
    return tuple(by_rule.values())[:_MOST_NOISE]


def _facts(log: JobLog) -> dict[str, str]:
    nccl = log.nccl
    sizes = sorted(nccl.communicators) if len(nccl.communicators) > 1 else []
    facts = {
        **log.host_facts.get("", {}),
        "NCCL": ", ".join(nccl.banners or nccl.quoted_versions),
        "ranks": str(nccl.size or ""),
        "communicator sizes": ", ".join(map(str, sizes)),
        "channels": str(nccl.channels or ""),
        "ring": nccl.ring[:200],
        "tree": _tree(nccl.tree),
        "GPU": log.launch.gpu,
        "launcher": log.launch.launcher,
        "platform": log.launch.platform,
    }
    return {name: value for name, value in facts.items() if value}


def _tree(parents: dict[int, int]) -> str:
    roots = [rank for rank, parent in parents.items() if parent < 0]
    edges = [f"{rank}->{parent}" for rank, parent in sorted(parents.items()) if parent >= 0]
    text = " ".join(edges[:_MOST_EDGES])
    if len(edges) > _MOST_EDGES:
        text += " ..."
    if roots and edges:
        text += f" (root: {name_numbers('rank', roots)})"
    return text


def _hosts(log: JobLog, conclusions: list[Conclusion]) -> tuple[Host, ...]:
    names = {each.host for each in log.nccl.processes.values()} | set(log.rank_hosts.values())
    names |= {host for _, host in log.launch.first_failed.values()}
    # Once or twice, "layer1: " is more likely the job's own output than pdsh's prefix.
    names |= {host for host, lines in log.speakers.items() if lines > 2}
    names -= log.aliases.keys()
    hosts = []
    for name in sorted(
        names.union(*(each.hosts for each in conclusions)) - {""}, key=lambda name: (len(name), name)
    ):
        facts = dict(log.host_facts.get(name, {}))
        if interface := log.nccl.interfaces.get(name):
            facts["interfaces"] = f"{interface.name} {interface.address}"
        if network := log.nccl.networks.get(name):
            facts["network"] = network[0]
        hosts.append(Host(name, facts))
    return tuple(hosts)


def _progress(snapshot: RankSnapshot) -> Rank:
    if snapshot.nccl_stage is None:
        return Rank(snapshot.rank, snapshot.host, "heard from")
    return Rank(snapshot.rank, snapshot.host, _PHASES[snapshot.nccl_stage], int(snapshot.nccl_stage))
