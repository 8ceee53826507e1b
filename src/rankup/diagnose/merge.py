"""One report from those on a job's logs, its dumps and its run directories."""

from __future__ import annotations

import dataclasses

from rankup import causes
from rankup.cause_id import CauseId
from rankup.report import Report


def merge(reports: list[Report]) -> Report:
    """The report that says most, with what the others add."""
    best, *others = sorted(reports, key=_says_less)
    passed = next((each for each in reports if each.command != "explain" and each.status != "failed"), None)
    if passed and best.command == "explain" and best.cause == CauseId.INSUFFICIENT_EVIDENCE:
        return passed
    findings = list(best.findings)
    for finding in (finding for report in others for finding in report.findings):
        # Beside another cause, a rank that never came is only the one that met it.
        if causes.of(finding.cause).is_vague or finding.cause == CauseId.RANK_STALLED:
            continue
        if finding.cause not in (each.cause for each in findings):
            findings.append(finding)
    failed = any(each.status == "failed" for each in reports)
    return dataclasses.replace(
        best,
        status="failed" if failed else best.status,
        findings=tuple(findings),
        facts={name: value for each in (*others, best) for name, value in each.facts.items()},
        hosts=next((each.hosts for each in (best, *others) if each.hosts), ()),
        links=next((each.links for each in (best, *others) if each.links), ()),
    )


def _says_less(report: Report) -> tuple[bool, ...]:
    """A cause comes first, then a symptom, then a failure of which nothing is known, then health."""
    return (
        not report.findings,
        report.cause == CauseId.INSUFFICIENT_EVIDENCE,
        causes.of(report.cause).is_symptom,
    )
