"""Turns the backends' results into one report, and decides what is changed and whether the job may start."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rankup.cause_id import CauseId
from rankup.phrases import bandwidth
from rankup.preflight import candidates, exclusion, host_report, remedies
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.handler import PreflightOptions
from rankup.preflight.inventory import Inventory, names
from rankup.preflight.messages import Backend, PreflightDecision
from rankup.preflight.network import TITLES
from rankup.preflight.repair import Repair, combine
from rankup.preflight.static_checks import StaticChecks
from rankup.report import Check, Finding, Remedy, Report, Speed

# Every node gets the report, so its size must not grow with a very large job. What is at fault comes first.
_MOST_HOSTS, _MOST_CONNECTIONS = 256, 2048
_MOST_ANNOUNCED = 4


@dataclass
class WeakParts:
    """What `check` has found by timing the parts. `failures` are GPUs that broke down under that."""

    checks: list[Check] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    failures: list[Finding] = field(default_factory=list)
    speeds: tuple[Speed, ...] = ()


class DecisionBuilder:
    """`results` has one entry for each backend that the script may use, the likeliest first."""

    def __init__(
        self,
        inventory: Inventory,
        options: PreflightOptions,
        static: StaticChecks,
        results: Sequence[BackendResult],
        weak: WeakParts | None = None,
    ) -> None:
        self._weak = weak or WeakParts()
        self._inventory, self._options, self._static, self._results = inventory, options, static, results
        self._stopping: list[Finding] = []
        self._repaired: list[Finding] = []
        self._warnings: list[Finding] = []
        self._applied: list[Repair] = []
        self._replaces: list[Backend] = []

    def build(self, rendezvous: Sequence[Finding], fatal: Sequence[Finding] = ()) -> PreflightDecision:
        """`fatal` stops the job whatever the trials have shown."""
        (self._repaired if self._options.fix else self._stopping).extend(rendezvous)
        for result in self._results:
            self._weigh(result)
        self._stopping[:0] = [*fatal, *self._weak.failures]
        self._add_suspicions({host for each in fatal for host in each.hosts})
        self._warnings += self._weak.warnings
        self._stopping, self._repaired, self._warnings = map(
            _merged, (self._stopping, self._repaired, self._warnings)
        )
        if self._stopping:
            # Nothing is changed for a job that does not start.
            findings = [remedies.unapplied(each) for each in self._stopping + self._repaired]
            warnings = tuple(map(remedies.unapplied, self._warnings))
            return PreflightDecision(replace(self._report(findings), status="failed", warnings=warnings))
        relays = any(
            each.backend == "rankup" and each.network.findings and each.passed for each in self._results
        )
        return PreflightDecision(
            self._report(self._repaired),
            tuple(combine(self._inventory, self._applied)),
            tuple(self._replaces),
            one_port=bool(self._replaces or relays) and len(self._inventory.members) > 1,
            announcements=() if self._options.check_only else self._announcements(),
            provisional=self._is_provisional(),
            conclusive=bool(self._results[0].passed or self._results[0].forbidden),
        )

    def _is_provisional(self) -> bool:
        """A script's settings can neither open a firewall nor unload a library."""
        main = self._results[0]
        changes = combine(self._inventory, main.repairs if self._will_work(main) else ())
        if main.backend != "nccl" or any(each.bundled_nccl for each in changes):
            return False
        return any(each.env for each in changes) or ("nccl" in self._replaces and not main.network.findings)

    def _weigh(self, result: BackendResult) -> None:
        works, shortfall = self._will_work(result), self._shortfall(result)
        findings = [
            self._with_remedies(result, finding, repair, applied=works) for finding, repair in result.problems
        ]
        self._warnings += result.warnings
        if works:
            self._repaired += findings
            self._applied += result.repairs
            if result.swap:
                self._replaces.append(result.backend)
            if shortfall:
                self._warnings.append(self._inventory.finding(CauseId.SLOW_TRANSPORT, "certain", shortfall))
        elif self._is_better_replaced(result):
            hosts = names(self._inventory.members[node] for node in result.at_fault)
            why = (
                f" A repair would slow the whole job, which can do without {hosts}." if result.curable else ""
            )
            self._stopping[:0] = [replace(each, summary=each.summary + why) for each in findings]
        elif shortfall and not self._options.started:
            refusal = f"A repair works, but is refused. {shortfall}"
            self._stopping += [replace(each, summary=f"{each.summary} {refusal}") for each in findings]
        else:
            (self._stopping if self._stops_the_job(result) else self._warnings).extend(findings)

    def _will_work(self, result: BackendResult) -> bool:
        if not result.problems:
            return True
        refused = self._shortfall(result) or self._is_better_replaced(result)
        return self._options.fix and result.curable and not refused

    def _is_better_replaced(self, result: BackendResult) -> bool:
        matters = result is self._results[0] and result.problems and not result.is_cured_for_free
        return bool(matters and result.at_fault) and self._options.replaceable.issuperset(result.at_fault)

    def _stops_the_job(self, result: BackendResult) -> bool:
        """A job gets its chance as long as any backend that it may use could work."""
        if self._options.check_only:
            return result is self._results[0]
        if self._options.started:
            return False
        if any(
            each.cause == CauseId.GPU_FAULT and each.confidence == "certain" for each, _ in result.problems
        ):
            return True  # another backend would meet the same GPU
        if self._options.nccl_worked and result.backend == "nccl" and result.fails_any_job:
            return True
        if self._options.backend is None and any(
            each.runtime.other_accelerator for each in self._inventory.members
        ):
            return False  # other makers' accelerators have backends that are not probed
        return all(each.proven and not self._will_work(each) for each in self._results)

    def _shortfall(self, result: BackendResult) -> str:
        """--min-busbw is about the job's main backend, not a Gloo group beside it."""
        least, measured = self._options.min_busbw, result.measurement
        if least and measured and measured.busbw < least and result is self._results[0]:
            return f"The all-reduce reaches {bandwidth(measured.busbw)}, below --min-busbw {least:g}."
        return ""

    def _with_remedies(
        self, result: BackendResult, finding: Finding, repair: Repair | None, *, applied: bool
    ) -> Finding:
        proven: list[Remedy] = []
        if result.swap:
            proven = [
                remedies.for_swap(
                    self._inventory, TITLES[result.backend], result.measurement, applied=applied
                )
            ]
        elif repair:
            proven = remedies.for_repair(self._inventory, repair, result, applied=applied)
        return remedies.lead_with(finding, proven)

    def _add_suspicions(self, stopped: set[str]) -> None:
        """Warn of what no finding covers. A low limit is raised even so: a job opens more than a probe."""
        covered = {finding.cause for result in self._results for finding, _ in result.problems}
        raises = (
            candidates.raise_limits(self._inventory, self._results[0].backend) if self._options.fix else []
        )
        self._applied += raises
        for suspicion in self._static.suspicions:
            finding = suspicion.finding
            is_fatal = finding.cause == CauseId.GPU_FAULT and stopped.issuperset(finding.hosts)
            if suspicion.hint or finding.cause in covered or is_fatal:
                continue
            for repair in raises:
                if finding.cause in repair.causes:
                    applied = remedies.for_repair(self._inventory, repair, None, applied=True)
                    finding = remedies.lead_with(finding, applied)
            self._warnings.append(finding)

    def _announcements(self) -> tuple[str, ...]:
        lines = []
        for label, findings in (("found", self._repaired), ("warning:", self._warnings)):
            for finding in findings:
                lines.append(f"{label} {finding.cause}: {finding.summary}")
                applied = [remedy for remedy in finding.remedies if remedy.applied]
                lines += [f"repaired: {remedies.announce(remedy)}" for remedy in applied[:_MOST_ANNOUNCED]]
                if len(applied) > _MOST_ANNOUNCED:
                    lines.append("repaired: the other nodes likewise; the report has their settings")
                fixes = [remedy.summary for remedy in finding.remedies if remedy.kind == "fix"]
                lines += [f"the permanent fix: {fix}" for fix in fixes[:1]]
        return tuple(dict.fromkeys(lines))

    def _report(self, findings: Sequence[Finding]) -> Report:
        inventory, results = self._inventory, self._results
        blamed = {host for finding in (*findings, *self._warnings) for host in finding.hosts}
        members = sorted(inventory.members, key=lambda member: member.name not in blamed)[:_MOST_HOSTS]
        shown = next((outcome for each in results if (outcome := each.failed or each.passed)), None)
        network = max(
            (each.network for each in results), key=lambda each: (bool(each.routes), bool(each.findings))
        )
        routes = sorted(network.routes, key=lambda route: route.outcome == "ok")
        return Report(
            command="check" if self._options.check_only else "run",
            status="repaired" if findings else "ok",
            findings=tuple(findings),
            warnings=tuple(self._warnings),
            facts={"nodes": str(len(inventory.members)), "ranks": str(inventory.world_size)},
            hosts=tuple(host_report.describe(each) for each in sorted(members, key=lambda each: each.index)),
            links=shown.links[:_MOST_CONNECTIONS] if shown else (),
            routes=tuple(routes[:_MOST_CONNECTIONS]),
            checks=(
                *self._static.checks,
                *(check for result in results for check in _rows(result)),
                *self._weak.checks,
            ),
            measurements=tuple(each.measurement for each in results if each.measurement),
            speeds=self._weak.speeds,
            exclude=exclusion.for_slurm(inventory, (*findings, *self._warnings)),
        )


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """A fault that both backends meet is one finding, with the repairs for both ahead of the advice."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        key = finding.cause, finding.summary, finding.hosts
        if first := merged.get(key):
            both = [*first.remedies, *(each for each in finding.remedies if each not in first.remedies)]
            finding = replace(first, remedies=tuple(sorted(both, key=lambda each: not each.verified)))
        merged[key] = finding
    return list(merged.values())


def _rows(result: BackendResult) -> list[Check]:
    """The trial has the last word: a blocked route that it did not need is only a warning."""
    return [
        replace(check, outcome="warning") if check.outcome == "failed" and not result.problems else check
        for check in result.network.checks
    ] + result.checks
