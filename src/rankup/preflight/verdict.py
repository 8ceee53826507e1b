"""Turns the examinations into one report, and decides what is changed and whether the job may start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rankup.preflight import candidates, inventory, remedies
from rankup.preflight.agent import Options
from rankup.preflight.candidates import Repair
from rankup.preflight.examination import Result
from rankup.preflight.job import Job
from rankup.preflight.network import TITLES
from rankup.preflight.orders import Backend, Verdict
from rankup.preflight.review import Review
from rankup.report import Check, Finding, Remedy, Report, Status


@dataclass
class _Tally:
    stopping: list[Finding] = field(default_factory=list)
    repaired: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    applied: list[Repair] = field(default_factory=list)
    replaces: list[Backend] = field(default_factory=list)


def decide(
    job: Job,
    options: Options,
    roll_call: Sequence[Finding],
    review: Review,
    results: Sequence[Result],
    in_doubt: bool,
) -> Verdict:
    """`in_doubt` means that the script may use a backend that was not examined."""
    tally = _Tally()
    (tally.repaired if options.fix else tally.stopping).extend(
        finding if options.fix else _unapplied(finding) for finding in roll_call
    )
    usable = [not result.problems or (options.fix and _is_worth_it(result, options)) for result in results]
    for result, works in zip(results, usable, strict=True):
        findings = _with_remedies(job, result, options, applied=works)
        tally.warnings += result.warnings
        if works:
            tally.repaired += findings
            tally.applied += result.repairs
            tally.replaces += [result.backend] * result.swap
        elif _stops_the_job(result, results, options, in_doubt):
            tally.stopping += findings
        else:
            tally.warnings += findings
        if result is results[0] and not result.problems and _too_slow(result, options):
            tally.warnings.append(job.finding("slow-transport", "certain", _speed_sentence(result, options)))
    _add_suspicions(job, options, review, results, tally)

    if tally.stopping:
        # Nothing is changed for a job that does not start.
        tally.stopping += map(_unapplied, tally.repaired)
        tally = _Tally(tally.stopping, warnings=list(map(_unapplied, tally.warnings)))
    status: Status = "failed" if tally.stopping else "repaired" if tally.repaired else "ok"
    relays = bool(tally.replaces) or any(
        each.backend == "rankup" and each.network.findings for each in results
    )
    return Verdict(
        _report(job, options, status, tally, review, results),
        tuple(candidates.combine(job, tally.applied)),
        tuple(tally.replaces),
        one_port=relays and not tally.stopping and len(job.members) > 1,
        announcements=() if tally.stopping or options.proving else _announcements(tally),
    )


def _stops_the_job(result: Result, results: Sequence[Result], options: Options, in_doubt: bool) -> bool:
    if options.proving:
        return result is results[0]
    # A refusal is the user's own rule. Otherwise, a job that might use another backend gets its chance.
    refused = result is results[0] and _too_slow(result, options)
    return refused or (not in_doubt and all(each.problems and each.proven for each in results))


def _too_slow(result: Result, options: Options) -> bool:
    measured = result.passed.measurement if result.passed else None
    return bool(measured and options.min_busbw and measured.busbw < options.min_busbw)


def _is_worth_it(result: Result, options: Options) -> bool:
    return result.curable and not _too_slow(result, options)


def _speed_sentence(result: Result, options: Options) -> str:
    assert result.passed
    assert result.passed.measurement
    busbw = result.passed.measurement.busbw
    return f"The all-reduce reaches {busbw:.3g} GB/s, below --min-busbw {options.min_busbw:g}."


def _with_remedies(job: Job, result: Result, options: Options, applied: bool) -> list[Finding]:
    measured = result.passed.measurement if result.passed else None
    findings = []
    for finding, repair in result.problems:
        proven: list[Remedy] = []
        if result.swap:
            proven = [remedies.for_swap(job, TITLES[result.backend], measured, applied)]
        elif repair:
            proven = remedies.for_repair(job, repair, measured, verified=True, applied=applied)
        if _too_slow(result, options):
            refusal = f" A repair works, but is refused. {_speed_sentence(result, options)}"
            finding = replace(finding, summary=finding.summary + refusal)
        findings.append(remedies.lead_with(finding, proven))
    return findings


def _add_suspicions(
    job: Job, options: Options, review: Review, results: Sequence[Result], tally: _Tally
) -> None:
    """Warn of what no finding has covered. A low limit is raised even so: a job opens more than a probe."""
    covered = {finding.cause for result in results for finding, _ in result.problems}
    backend: Backend = "nccl" if any(result.backend == "nccl" for result in results) else "gloo"
    raises = (
        {repair.causes[0]: repair for repair in candidates.raise_limits(job, backend)} if options.fix else {}
    )
    tally.applied += raises.values()
    for suspicion in review.suspicions:
        finding = suspicion.finding
        if suspicion.hint or finding.cause in covered:
            continue
        if finding.cause in raises:
            applied = remedies.for_repair(job, raises.pop(finding.cause), None, verified=False, applied=True)
            finding = remedies.lead_with(finding, applied)
        tally.warnings.append(finding)


def _unapplied(finding: Finding) -> Finding:
    return replace(finding, remedies=tuple(replace(remedy, applied=False) for remedy in finding.remedies))


def _announcements(tally: _Tally) -> tuple[str, ...]:
    lines = []
    for label, findings in (("found", tally.repaired), ("warning", tally.warnings)):
        for finding in findings:
            lines.append(f"{label}: {finding.cause}: {finding.summary}")
            lines += [
                f"repaired: {remedies.announce(remedy)}" for remedy in finding.remedies if remedy.applied
            ]
            fixes = [remedy.summary for remedy in finding.remedies if remedy.kind == "fix"]
            lines += [f"to fix it for good: {fix}" for fix in fixes[:1]]
    return tuple(dict.fromkeys(lines))


def _report(
    job: Job, options: Options, status: Status, tally: _Tally, review: Review, results: Sequence[Result]
) -> Report:
    checks: list[Check] = list(review.checks)
    for result in results:
        # The trial has the last word: a blocked route that it did not need is only a warning.
        harmless = not result.problems
        checks += [
            replace(each, outcome="warning") if harmless and each.outcome == "failed" else each
            for each in result.network.checks
        ]
        checks += result.checks
    shown = next((outcome for each in results if (outcome := each.failed or each.passed)), None)
    with_routes = sorted(
        (each.network for each in results if each.network.routes), key=lambda each: not each.findings
    )
    return Report(
        command="check" if options.proving else "run",
        status=status,
        findings=tuple(tally.stopping + tally.repaired),
        warnings=tuple(tally.warnings),
        facts={"nodes": str(len(job.members)), "ranks": str(job.world_size)},
        hosts=tuple(map(inventory.describe, job.members)),
        links=shown.links if shown else (),
        routes=with_routes[0].routes if with_routes else (),
        checks=tuple(checks),
        measurements=tuple(
            each.passed.measurement for each in results if each.passed and each.passed.measurement
        ),
    )
