"""Reports, from the state of a job."""

from __future__ import annotations

import os
import signal
from dataclasses import replace

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.diagnose.progress import group_stacks, progress
from rankup.job.events import Finish
from rankup.job.failures import USER_SIGNALS
from rankup.job.settings import PolicySettings
from rankup.job.state import EndingSignal, JobState
from rankup.job.training import LastSave
from rankup.report import HEALTHY, Attempt, Evidence, Finding, Host, Period, Report

_MOST_SYMPTOMS = 6


def of_attempt(state: JobState, now: float, finding: Finding | None, decision: str) -> Report:
    """The running attempt alone, which ends with `finding`."""
    snapshots = state.of_world(finding.world if finding else "").ranks.values()
    return Report(
        "run",
        "failed" if finding else "ok",
        findings=(_with_symptoms(state, finding),) if finding else (),
        facts={"blind spots": " ".join(state.blind_spots)} if state.blind_spots else {},
        hosts=tuple(map(Host, dict.fromkeys(map(state.hostname, state.members)))),
        ranks=tuple(map(progress, snapshots)),
        stacks=group_stacks(snapshots) if finding else (),
        attempts=(_entry(state, now, finding, decision),),
    )


def of_job(state: JobState, now: float, finding: Finding | None, decision: str = "") -> Report:
    report, attempts = of_attempt(state, now, finding, decision), [each.entry for each in state.past]
    running = state.is_running
    if state.past and (idle_since := state.past[-1].idle_since) is not None:
        lost = (state.attempt.progress_at if running else now) - idle_since
        attempts[-1] = replace(attempts[-1], lost_seconds=round(lost, 1))
    if running:
        attempts += report.attempts
    elif attempts:
        attempts[-1] = replace(attempts[-1], decision=f"{attempts[-1].decision} {decision}".strip())
    same = (finding.cause, finding.ranks) if finding else None
    warnings = tuple(each for each in state.warnings if (each.cause, each.ranks) != same)
    return replace(report, warnings=warnings, attempts=tuple(attempts), waiting=tuple(state.waiting))


def finish_on_signal(state: JobState, now: float, caught: EndingSignal) -> Finish:
    known = state.nodes[caught.node].node
    finding = stopped_by_signal(known.hostname, caught.number, caught.rank)
    if is_preemption(state.settings, caught.number):
        decision = "Stopping on the signal. Exit status 75 asks the scheduler to requeue the job."
        report = of_job(state, now, finding, decision)
        return Finish(report, os.EX_TEMPFAIL, note=decision, last_save=LastSave(by_all=True))
    return Finish(of_job(state, now, finding), 128 + caught.number, caught.number)


def is_preemption(settings: PolicySettings, number: int) -> bool:
    return settings.jit_checkpoint and number in (signal.SIGTERM, *USER_SIGNALS)


def stopped_by_signal(host: str, number: int, rank: int | None = None) -> Finding:
    who, then = ("rankup", "stopped") if rank is None else (f"Rank {rank}", "rankup stopped")
    summary = f"{who} on {host} got {signal.Signals(number).name}, and {then} the job."
    facts = Facts(variant="hangup" if number == signal.SIGHUP else "", under_rankup=True)
    return Finding(
        CauseId.JOB_KILLED, "certain", summary, hosts=(host,), remedies=advise(CauseId.JOB_KILLED, facts)
    )


def _with_symptoms(state: JobState, finding: Finding) -> Finding:
    """What the nodes' hardware and disks have shown since the start, those at fault first."""
    seen = [
        Evidence(state.hostname(node), 0, f"since the start: {text}")
        for node, symptoms in (state.attempt.symptoms.items() if state.is_running else ())
        for text in symptoms
    ]
    seen.sort(key=lambda each: each.source not in finding.hosts)
    return replace(finding, evidence=(*finding.evidence, *seen[:_MOST_SYMPTOMS]))


def _entry(state: JobState, now: float, finding: Finding | None, decision: str) -> Attempt:
    attempt = state.attempt
    stalls = list(attempt.past_stalls)
    if attempt.stall:
        stalls.append(Period(round(attempt.stall.since, 1), round(now - attempt.stall.since, 1)))
    return Attempt(
        attempt.number,
        round(attempt.started_at, 1),
        round(now - attempt.started_at, 1),
        finding.cause if finding else HEALTHY,
        finding.summary if finding else "",
        finding.ranks if finding else (),
        finding.hosts if finding else (),
        lost_seconds=round(now - attempt.progress_at, 1) if finding else 0.0,
        decision=decision,
        nodes=attempt.hosts,
        stalls=tuple(stalls),
        resumed_step=attempt.resumed_step,
        steps_lost=None if finding or attempt.resumed_step is None else 0,
    )
