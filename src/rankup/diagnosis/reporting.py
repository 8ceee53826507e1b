"""Puts the verdict and the rebuilt job into a report."""

from __future__ import annotations

import dataclasses

from rankup import causes
from rankup.causes import Facts
from rankup.causes.model import Weight
from rankup.diagnosis import circumstances, comparisons, hangs, verdict
from rankup.diagnosis.conclusions import Conclusion, conclude
from rankup.diagnosis.job import Job, Stage
from rankup.diagnosis.sightings import Sighting
from rankup.phrases import name_numbers
from rankup.report import Finding, Host, Link, Noise, Rank, Report

_MOST_FINDINGS = 6
_MOST_NOISE = 20
_PHASES = {
    Stage.STARTED: "started",
    Stage.CHOSE_NETWORK: "chose a network",
    Stage.MEETING_PEERS: "meeting the other ranks",
    Stage.CONNECTING: "connecting",
    Stage.READY: "NCCL ready",
    Stage.CLOSED: "NCCL closed",
}
# These break one link, and both its ends then fail to finish NCCL's set-up.
_LINK_CAUSES = ("p2p-limit", "p2p-unsupported")
_SAY_LITTLE = ("insufficient-evidence", "job-killed")


def build(job: Job, sightings: list[Sighting]) -> Report:
    """The report on a job's logs."""
    failed = verdict.failures(sightings, job)
    conclusions = _conclusions(
        job, failed, has_noise=any(each.weight == Weight.HARMLESS for each in sightings)
    )
    broken = _broken_links(conclusions[0], job) if conclusions else set()
    return Report(
        command="explain",
        status="failed" if conclusions else "ok",
        findings=tuple(_finding(each, job) for each in conclusions[:_MOST_FINDINGS]),
        warnings=tuple(_finding(each, job) for each in _warnings(job)),
        noise=_noise(sightings, failed, conclusions),
        facts=_facts(job),
        hosts=_hosts(job, conclusions),
        ranks=_ranks(job),
        links=tuple(Link(*ends, transport, ends in broken) for ends, transport in sorted(job.links.items())),
    )


def _conclusions(job: Job, failed: list[Sighting], has_noise: bool) -> list[Conclusion]:
    conclusions = [conclude(root, failed, job) for root in verdict.roots(failed)]
    only_interrupted = bool(conclusions) and conclusions[0].facts.variant == "interrupted"
    if hang := hangs.silent_hang(job):
        if not conclusions or (only_interrupted and hang.cause != "insufficient-evidence"):
            conclusions = [hang]
        elif hang.cause == "p2p-hang" and conclusions[0].cause == "port-in-use":
            conclusions.append(hang)  # a job that got as far as NCCL had its port, so this is another run
        elif hang.cause == "p2p-hang" and conclusions[0].facts.variant == "scheduler":
            conclusions.insert(0, dataclasses.replace(hang, confidence="possible"))
    if (diverged := _divergence(job)) and "non-finite" not in (each.cause for each in conclusions):
        explains_the_end = not conclusions or conclusions[0].cause in _SAY_LITTLE
        conclusions.insert(0 if explains_the_end else len(conclusions), diverged)
    if conclusions:
        root = circumstances.reconsider(comparisons.refine(conclusions[0], job), job)
        conclusions[0] = hangs.first_collective_hung(root, job) or root
    elif not job.recognised and not has_noise:
        summary = (
            "This does not look like the log of a distributed job, so it shows neither failure nor health."
        )
        conclusions = [
            Conclusion("insufficient-evidence", "certain", summary, [], facts=Facts(variant="no-log"))
        ]
    return conclusions


def _divergence(job: Job) -> Conclusion | None:
    if not (diverged := job.numerics.diverged()):
        return None
    value, streak = diverged
    summary = f"The {value} became NaN or infinite, and stayed so to the end of the log."
    return Conclusion("non-finite", "likely", summary, [streak.first, streak.last])


def _warnings(job: Job) -> list[Conclusion]:
    over_sockets = any(transport.startswith("NET/Socket") for transport in job.links.values())
    for host, interface in job.interfaces.items():
        if over_sockets and interface.name.startswith("ib"):
            summary = (
                f"NCCL sends through TCP sockets, although {interface.name} shows that there is InfiniBand."
            )
            return [Conclusion("slow-transport", "likely", summary, [interface.quote], hosts={host})]
    return []


def _broken_links(root: Conclusion, job: Job) -> set[tuple[int, int]]:
    if root.cause not in _LINK_CAUSES:
        return set()
    ready = {each.rank for each in job.processes.values() if each.stage >= Stage.READY}
    broken = {
        (source, target)
        for (source, target), transport in job.links.items()
        if ready and source in root.ranks and target not in ready and transport.startswith("P2P")
    }
    if broken:
        root.ranks |= {target for _, target in broken}
        source, target = min(broken)
        root.summary += f" The link from rank {source} to rank {target} failed."
    return broken


def _finding(conclusion: Conclusion, job: Job) -> Finding:
    return Finding(
        cause=conclusion.cause,
        confidence=conclusion.confidence,
        summary=conclusion.summary,
        ranks=tuple(sorted(conclusion.ranks)),
        hosts=tuple(sorted(conclusion.hosts)),
        evidence=tuple(quote.evidence() for quote in conclusion.quotes),
        remedies=causes.advise(conclusion.cause, circumstances.facts_for(conclusion, job)),
        traceback=conclusion.traceback,
    )


def _noise(
    sightings: list[Sighting], failed: list[Sighting], conclusions: list[Conclusion]
) -> tuple[Noise, ...]:
    """The alarming lines that can be ignored: harmless ones, survived ones and echoes."""
    standing = {id(each) for each in failed}
    named = {each.cause for each in conclusions}
    quoted = {id(quote) for each in conclusions for quote in each.quotes}
    by_rule: dict[tuple[str, str], Noise] = {}
    for each in sightings:
        if each.weight == Weight.HARMLESS:
            reason = each.rule.says
        elif each.survived_by and id(each) not in standing and (each.ever_survived or not conclusions):
            reason = "The job went on after this."
        elif each.cause not in named and each.weight in (Weight.ECHO, Weight.SYMPTOM):
            reason = "An echo: this follows from the first failure."
        elif each.cause not in named and each.rule.name == "launcher-clean-up":
            reason = "The launcher is ending the other ranks after one failed. It is not the cause."
        else:
            continue
        if seen := by_rule.get((each.rule.name, reason)):
            by_rule[each.rule.name, reason] = dataclasses.replace(seen, count=seen.count + each.count)
        elif id(each.first) not in quoted and not each.is_source_code:
            quoted.add(id(each.first))
            by_rule[each.rule.name, reason] = Noise(each.first.evidence(), reason, each.count)
    return tuple(by_rule.values())[:_MOST_NOISE]


def _facts(job: Job) -> dict[str, str]:
    roots = [rank for rank, parent in job.tree.items() if parent < 0]
    edges = [f"{rank}->{parent}" for rank, parent in sorted(job.tree.items()) if parent >= 0]
    facts = {
        **job.facts.get("", {}),
        "NCCL": ", ".join(job.banners or job.quoted_versions),
        "ranks": str(job.size or ""),
        "communicator sizes": ", ".join(map(str, sorted(job.communicators))) * (len(job.communicators) > 1),
        "channels": str(job.channels or ""),
        "ring": job.ring[:200],
        "tree": " ".join(edges[:32])
        + " ..." * (len(edges) > 32)
        + f" (root: {name_numbers('rank', roots)})" * bool(roots and edges),
        "launcher": job.launch.launcher,
        "platform": job.launch.platform,
    }
    return {name: value for name, value in facts.items() if value}


def _hosts(job: Job, conclusions: list[Conclusion]) -> tuple[Host, ...]:
    names = {each.host for each in job.processes.values()} | set(job.rank_hosts.values())
    names |= {host for _, host in job.launch.first_failed.values()}
    # Once or twice, "layer1: " is more likely the job's own output than pdsh's prefix.
    names |= {host for host, lines in job.speakers.items() if lines > 2}
    names -= job.aliases.keys()
    hosts = []
    for name in sorted(
        names.union(*(each.hosts for each in conclusions)) - {""}, key=lambda name: (len(name), name)
    ):
        facts = dict(job.facts.get(name, {}))
        if interface := job.interfaces.get(name):
            facts["interfaces"] = f"{interface.name} {interface.address}"
        if network := job.networks.get(name):
            facts["network"] = network[0]
        hosts.append(Host(name, facts))
    return tuple(hosts)


def _ranks(job: Job) -> tuple[Rank, ...]:
    stages: dict[int | None, Stage] = {}
    for process in job.processes.values():
        stages[process.rank] = max(process.stage, stages.get(process.rank, process.stage))
    return tuple(
        Rank(rank, host, _PHASES[stages[rank]], int(stages[rank]))
        if rank in stages
        else Rank(rank, host, "heard from")
        for rank, host in sorted(job.rank_hosts.items())
    )
