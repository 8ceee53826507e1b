"""Joins what the rendezvous, the preflight and the coordinator found into the job's one report."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from rankup.agent import patching, secrets
from rankup.launchers.launcher import Launcher
from rankup.report import Evidence, Finding, Report


def join(
    outcome: Report,
    checked: Report,
    early_repairs: Sequence[Finding],
    blind_spots: Collection[str],
    launcher: Launcher,
    facts: Mapping[str, str],
) -> Report:
    # The preflight's findings include those of the rendezvous.
    before = patching.without_failed_repairs(checked.findings or early_repairs, blind_spots, launcher)
    repairs = tuple(each for each in before if any(remedy.applied for remedy in each.remedies))
    known = (*repairs, *outcome.findings, *outcome.warnings)
    failures = outcome.findings + tuple(each for each in before if each not in known)
    failed = outcome.status == "failed"
    foreseen = [each for each in checked.warnings if outcome.findings and each.cause == outcome.cause]
    if foreseen:
        # A warning that has come true is evidence, and no second finding.
        evidence = (*failures[0].evidence, *(Evidence("preflight", 0, each.summary) for each in foreseen))
        failures = (replace(failures[0], evidence=evidence), *failures[1:])
    warnings = outcome.warnings + tuple(each for each in checked.warnings if each not in foreseen)
    report = replace(
        outcome,
        status="failed" if failed else "repaired" if repairs else "ok",
        findings=failures + repairs if failed else repairs,
        warnings=warnings + (() if failed else failures),
        noise=checked.noise,
        facts={**checked.facts, **outcome.facts, **facts},
        hosts=checked.hosts or outcome.hosts,
        links=checked.links,
        routes=checked.routes,
        checks=checked.checks,
        measurements=checked.measurements,
        exclude=checked.exclude,
    )
    return secrets.scrubbed(report)
