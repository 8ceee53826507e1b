"""For a job without torch: collects what a bare NCCL error leaves out, by starting one rank on each node."""

from __future__ import annotations

from dataclasses import replace

from rankup.host.libnccl import SoloInit
from rankup.preflight import trial
from rankup.preflight.crew import Crew, NotCheckedError
from rankup.preflight.job import Job, Member, names
from rankup.preflight.orders import Runtime
from rankup.report import Check, Finding, Outcome

_NAME = "NCCL with one rank"


def examine(crew: Crew, job: Job) -> tuple[Job, list[Check], list[Finding]]:
    """The job with each node's libnccl filled in, the rows for the report, and the failures."""
    crew.show(_NAME)
    try:
        inits = crew.ask("init alone", SoloInit)
    except NotCheckedError as why:
        return job, [Check(_NAME, "not checked", str(why))], []
    job = job.with_runtimes([Runtime(nccl=init.library) for init in inits])
    checks, findings = [], []
    for init, members in job.group(lambda member: replace(inits[member.index], log=())).items():
        outcome: Outcome = "not checked" if init.library is None else "failed" if init.error else "ok"
        checks.append(Check(_NAME, outcome, init.error, tuple(member.name for member in members)))
        if outcome == "failed":
            findings.append(_explain(job, members, inits[members[0].index]))
    return job, checks, findings


def _explain(job: Job, members: list[Member], init: SoloInit) -> Finding:
    assert init.library
    summary = (
        f"On {names(members)}, NCCL {init.library.version} from {init.library.path} fails even with one rank "
        f"({init.error}), which rules out the network and P2P."
    )
    logs = {f"probe on {members[0].name}": list(init.log)} if init.log else {}
    if found := trial.read_logs(logs):
        return job.finding(
            found.cause, found.confidence, f"{summary} {found.summary}", members, found.evidence
        )
    return job.finding("insufficient-evidence", "possible", summary, members, trial.last_words(logs))
