"""Runs the checks that only read, and turns their notes into rows of the report and into suspicions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rankup.preflight.job import Job, Member, names
from rankup.preflight.orders import Backend
from rankup.report import Check, Finding, Outcome, Remedy


@dataclass(frozen=True)
class Note:
    """What one check saw. `detail` completes "On node1, ...".

    The advice is the catalogue's, fitted to `facts`, unless the note has a `remedy` of its own.
    A `hint` is common on machines that work, so it becomes a finding only to explain a failed trial.
    An estimate is `disproved_by` a trial that passes on that backend.
    """

    outcome: Outcome
    detail: str
    cause: str = ""
    hint: bool = False
    facts: Mapping[str, Any] = field(default_factory=dict)
    remedy: Remedy | None = None
    no_workaround: bool = False
    about: Sequence[Member] = ()
    disproved_by: Backend | None = None


@dataclass(frozen=True)
class Suspicion:
    finding: Finding
    hint: bool
    row: Check
    disproved_by: Backend | None


HostCheck = Callable[[Member, Job], Note | None]
JobCheck = Callable[[Job], Note | None]


@dataclass
class Review:
    checks: list[Check] = field(default_factory=list)
    suspicions: list[Suspicion] = field(default_factory=list)

    def check_hosts(self, job: Job, checks: Mapping[str, HostCheck]) -> None:
        """Hosts with equal notes share a row."""
        for name, check in checks.items():
            groups: dict[tuple[Outcome, str], tuple[Note, list[Member]]] = {}
            for member in job.members:
                if note := _guarded(check, member, job):
                    groups.setdefault((note.outcome, note.detail), (note, []))[1].append(member)
            for note, members in groups.values():
                self._add(job, name, note, members, f"On {names(members)}, {note.detail.rstrip('.')}.")

    def check_job(self, job: Job, checks: Mapping[str, JobCheck]) -> None:
        for name, check in checks.items():
            if note := _guarded(check, job):
                self._add(job, name, note, note.about, f"{note.detail}.")

    def about(self, cause: str) -> list[Finding]:
        return [each.finding for each in self.suspicions if each.finding.cause == cause]

    def note_pass(self, backend: Backend) -> None:
        """A trial has passed, so what was only an estimate of its needs is no longer a warning."""
        for suspicion in [each for each in self.suspicions if each.disproved_by == backend]:
            self.suspicions.remove(suspicion)
            row = suspicion.row
            passed = replace(row, outcome="ok", detail=f"{row.detail}, but the all-reduce passes")
            self.checks[self.checks.index(row)] = passed

    def _add(self, job: Job, name: str, note: Note, members: Sequence[Member], sentence: str) -> None:
        self.checks.append(Check(name, note.outcome, note.detail, tuple(member.name for member in members)))
        if note.cause:
            finding = job.finding(note.cause, "possible", sentence, members, **note.facts)
            if note.remedy:
                finding = replace(finding, remedies=(note.remedy,))
            elif note.no_workaround:
                lasting = tuple(each for each in finding.remedies if each.kind != "workaround")
                finding = replace(finding, remedies=lasting)
            self.suspicions.append(Suspicion(finding, note.hint, self.checks[-1], note.disproved_by))


def _guarded(check: Callable[..., Note | None], *arguments: object) -> Note | None:
    try:
        return check(*arguments)
    except Exception as error:
        return Note("not checked", f"{type(error).__name__}: {error}")


def ok(detail: str) -> Note:
    return Note("ok", detail)


def not_checked(why: str) -> Note:
    return Note("not checked", why)


def warning(cause: str, detail: str, *, about: Sequence[Member] = (), **facts: Any) -> Note:
    return Note("warning", detail, cause, facts=facts, about=about)


def hint(cause: str, detail: str, *, about: Sequence[Member] = (), **facts: Any) -> Note:
    return Note("warning", detail, cause, hint=True, facts=facts, about=about)
