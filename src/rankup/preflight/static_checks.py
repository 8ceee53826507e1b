"""Runs the checks that only read, and turns what they see into rows of the report and into suspicions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rankup.preflight.inventory import Inventory, SurveyedNode, names
from rankup.report import Check, Confidence, Finding, Outcome, Remedy

Proof = Literal["nccl", "rdma"]


@dataclass(frozen=True)
class CheckResult:
    """What one check saw. `detail` completes "On node1, ...".

    The advice is the catalogue's, fitted to `facts`, unless it has a `remedy` of its own.
    A `hint` is common on machines that work, so it becomes a finding only to explain a failed trial.
    An estimate is `disproved_by` a trial that passes on NCCL, or by one that does so over RDMA.
    """

    outcome: Outcome
    detail: str
    cause: str = ""
    hint: bool = False
    facts: Mapping[str, Any] = field(default_factory=dict)
    remedy: Remedy | None = None
    no_workaround: bool = False
    about: Sequence[SurveyedNode] = ()
    disproved_by: Proof | None = None
    confidence: Confidence = "possible"


@dataclass(frozen=True)
class Suspicion:
    finding: Finding
    hint: bool
    row: Check
    disproved_by: Proof | None


HostCheck = Callable[[SurveyedNode, Inventory], CheckResult | None]
JobCheck = Callable[[Inventory], CheckResult | None]


@dataclass
class StaticChecks:
    checks: list[Check] = field(default_factory=list)
    suspicions: list[Suspicion] = field(default_factory=list)

    def check_hosts(self, inventory: Inventory, checks: Mapping[str, HostCheck]) -> None:
        """Hosts with equal observations share a row."""
        for name, check in checks.items():
            groups: dict[tuple[Outcome, str], tuple[CheckResult, list[SurveyedNode]]] = {}
            for member in inventory.members:
                if seen := _guarded(check, member, inventory):
                    groups.setdefault((seen.outcome, seen.detail), (seen, []))[1].append(member)
            for seen, members in groups.values():
                self._add(inventory, name, seen, members, f"On {names(members)}, {seen.detail.rstrip('.')}.")

    def check_job(self, inventory: Inventory, checks: Mapping[str, JobCheck]) -> None:
        for name, check in checks.items():
            if seen := _guarded(check, inventory):
                self._add(inventory, name, seen, seen.about, f"{seen.detail}.")

    def about(self, cause: str) -> list[Finding]:
        return [each.finding for each in self.suspicions if each.finding.cause == cause]

    def note_pass(self, proof: Proof) -> None:
        """A trial has passed, so what was only an estimate of its needs is no longer a warning."""
        for suspicion in [each for each in self.suspicions if each.disproved_by == proof]:
            self.suspicions.remove(suspicion)
            row = suspicion.row
            passed = replace(row, outcome="ok", detail=f"{row.detail}, but the all-reduce passes")
            self.checks[self.checks.index(row)] = passed

    def _add(
        self,
        inventory: Inventory,
        name: str,
        seen: CheckResult,
        members: Sequence[SurveyedNode],
        sentence: str,
    ) -> None:
        self.checks.append(Check(name, seen.outcome, seen.detail, tuple(member.name for member in members)))
        if seen.cause:
            finding = inventory.finding(seen.cause, seen.confidence, sentence, members, **seen.facts)
            if seen.remedy:
                finding = replace(finding, remedies=(seen.remedy,))
            elif seen.no_workaround:
                lasting = tuple(each for each in finding.remedies if each.kind != "workaround")
                finding = replace(finding, remedies=lasting)
            self.suspicions.append(Suspicion(finding, seen.hint, self.checks[-1], seen.disproved_by))


def _guarded(check: Callable[..., CheckResult | None], *arguments: object) -> CheckResult | None:
    try:
        return check(*arguments)
    except Exception as error:
        return CheckResult("not checked", f"{type(error).__name__}: {error}")


def ok(detail: str) -> CheckResult:
    return CheckResult("ok", detail)


def not_checked(why: str) -> CheckResult:
    return CheckResult("not checked", why)


def warning(cause: str, detail: str, *, about: Sequence[SurveyedNode] = (), **facts: Any) -> CheckResult:
    return CheckResult("warning", detail, cause, facts=facts, about=about)


def hint(cause: str, detail: str, *, about: Sequence[SurveyedNode] = (), **facts: Any) -> CheckResult:
    return CheckResult("warning", detail, cause, hint=True, facts=facts, about=about)
