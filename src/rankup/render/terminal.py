"""A report as terminal text: the root cause, the lines that prove it, and what to do.

The summary of `run` lands at the end of a job's log, on every host. It is laid out with less and less
detail until it fits `SUMMARY_LINES`; the run directory has the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TextIO

from rankup.phrases import bandwidth, clip, count, inert, inert_lines, name_numbers, name_some
from rankup.render import tables, wording
from rankup.render.sheet import Sheet, Style, terminal_width, wants_colour, write
from rankup.render.tracebacks import shorten
from rankup.render.wording import RUN_DIRECTORY
from rankup.report import Check, Evidence, Finding, Remedy, Report

SUMMARY_LINES = 25

_LONGEST_QUOTE = 400
_LONGEST_NOISE = 160
_LONGEST_PLACE = 40
_MOST_ROUTES = 8
_MOST_VARIANTS = 4
_COLOURS: dict[str, Style] = {
    "ok": "green",
    "repaired": "green",
    "warning": "yellow",
    "failed": "red",
    "not checked": "dim",
}


@dataclass(frozen=True)
class _Detail:
    """The most of each thing to show. `others` are the findings after those in full, and the warnings."""

    in_full: int = 4
    others: int = 12
    evidence: int = 5
    remedies: int = 5
    stacks: int = 6
    frames: int = 4
    noise: int = 5
    attempts: int = 10
    confirm_the_certain: bool = True
    summary_lines: int | None = None
    advice_lines: int | None = None
    shell_lines: int | None = None


def _less_and_less() -> Iterator[_Detail]:
    detail = _Detail(noise=0, confirm_the_certain=False)
    cuts: tuple[dict[str, Any], ...] = (
        {"in_full": 2, "others": 4, "evidence": 4, "remedies": 3, "stacks": 4, "frames": 3, "attempts": 6},
        {"frames": 2, "evidence": 3},
        {"frames": 1, "others": 3},
        {"in_full": 1, "attempts": 3},
        {"remedies": 2, "stacks": 3},
        {"evidence": 2, "others": 2, "advice_lines": 3},
        {"remedies": 1, "summary_lines": 6},
        {"stacks": 0, "evidence": 1, "others": 1, "attempts": 2},
        {"summary_lines": 4, "advice_lines": 2, "shell_lines": 4, "attempts": 0},
    )
    for cut in cuts:
        detail = replace(detail, **cut)
        yield detail


def print_report(report: Report, stream: TextIO) -> None:
    """Print `report`, wrapped and in colour only if `stream` is a terminal."""
    write(format_report(report, width=terminal_width(stream), colour=wants_colour(stream)), stream)


def format_report(report: Report, *, width: int | None = None, colour: bool = False) -> str:
    if report.command == "explain" and report.findings:
        return _lay_out(report, _Detail(in_full=3, evidence=3, noise=3), width).text(colour)
    if report.command != "run":
        return _lay_out(report, _Detail(), width).text(colour)
    traceback = len(shorten(report.findings[0].traceback)) if report.findings else 0
    for detail in _less_and_less():
        sheet = _lay_out(report, detail, width)
        if len(sheet.lines) - traceback <= SUMMARY_LINES:
            break
    return sheet.text(colour)


def _lay_out(report: Report, detail: _Detail, width: int | None) -> Sheet:
    sheet = Sheet(width)
    # Tables come first, so that the root cause is what stays on the screen.
    if report.command == "bench":
        _benchmark(sheet, report)
        if report.status == "ok" and not report.warnings:
            return sheet
    elif report.command == "check":
        _checks(sheet, report)
        _routes(sheet, report)
        _bandwidth(sheet, report)
    sheet.gap()
    _headline(sheet, report)
    if report.findings:
        _finding(sheet, report.findings[0], detail, report)
    _other_findings(sheet, report, detail)
    _attempts(sheet, report, detail)
    _noise(sheet, report, detail)
    if report.exclude:
        sheet.gap()
        sheet.line(
            ("To do without the weak nodes, give Slurm: ", "bold"), (wording.exclusion(report), "cyan")
        )
    if RUN_DIRECTORY in report.facts:
        if len(sheet.lines) > 1:
            sheet.gap()
        sheet.line(("Logs and report: ", "dim"), report.facts[RUN_DIRECTORY])
    return sheet


def _headline(sheet: Sheet, report: Report) -> None:
    sheet.line(
        (f"rankup: {report.status}: ", _COLOURS[report.status]),
        (wording.headline(report), "bold"),
        (_qualifier(report.findings[0]) if report.findings else _extent(report), "dim"),
        indent=0,
    )


def _qualifier(finding: Finding) -> str:
    return f" ({'; '.join(filter(None, (finding.confidence, wording.culprits(finding))))})"


def _extent(report: Report) -> str:
    """What an all-clear covers."""
    if report.command == "check":
        skipped = len({check.name for check in report.checks if check.outcome == "not checked"})
        return f" ({skipped} not checked)" if skipped else ""
    return f" ({extent})" if (extent := wording.job_size(report)) else ""


def _finding(sheet: Sheet, finding: Finding, detail: _Detail, root_of: Report | None = None) -> None:
    """The root cause, alone, is shown with its traceback, or else with the stacks of its report."""
    sheet.prose(finding.summary, most=detail.summary_lines)
    traceback = shorten(finding.traceback) if root_of else []
    if traceback:
        sheet.gap()
        for line in traceback:
            sheet.line(line, indent=4)
    said = {line.strip() for line in (*traceback, *inert_lines(finding.summary))}
    evidence = [each for each in finding.evidence if inert(each.text).strip() not in said]
    if evidence:
        sheet.gap()
    for each in evidence[: detail.evidence]:
        repeats = finding.traceback.endswith(each.text.strip()[-_LONGEST_NOISE:]) and traceback
        text = "the last line above" if repeats else clip(each.text.strip(), _LONGEST_QUOTE)
        sheet.line((_place(each), "dim"), text, indent=4)
    if root_of and not traceback:
        _stacks(sheet, root_of, detail)
    remedies = _worth_showing(finding, detail)
    if remedies:
        sheet.gap()
    for remedy in remedies:
        _remedy(sheet, remedy, detail)


def _worth_showing(finding: Finding, detail: _Detail) -> list[Remedy]:
    remedies = wording.best_first(finding.remedies)
    if finding.confidence == "certain" and not detail.confirm_the_certain:
        # A first remedy that confirms is the next step, as when the evidence is certainly too thin.
        remedies[1:] = [remedy for remedy in remedies[1:] if remedy.kind != "confirm"]
    return remedies[: detail.remedies]


def _place(evidence: Evidence) -> str:
    """Where a line is from. A long path loses its start, or the line would begin off the screen."""
    place = wording.place(evidence)
    if len(place) > _LONGEST_PLACE and evidence.line and (cut := place.find("/", -_LONGEST_PLACE)) > 0:
        place = "..." + place[cut:]
    return f"{clip(place, _LONGEST_QUOTE)}: " if place else ""


def _stacks(sheet: Sheet, report: Report, detail: _Detail) -> None:
    stacks = [stack for stack in wording.suspects_first(report) if stack.frames]
    shown, hidden = stacks[: detail.stacks], stacks[detail.stacks :]
    if not shown:
        return
    sheet.gap()
    names = [name_numbers("rank", stack.ranks, most=3) for stack in shown]
    column = max(map(len, names)) + 2
    for name, stack in zip(names, shown, strict=True):
        for depth, frame in enumerate(reversed(stack.frames[-detail.frames :])):
            text = clip(frame.strip(), _LONGEST_QUOTE)
            if depth:
                sheet.line((f"from {text}", "dim"), indent=4 + column)
            else:
                sheet.line((name.ljust(column), "bold"), text, indent=4)
    if hidden:
        ranks = count(sum(len(stack.ranks) for stack in hidden), "rank")
        sheet.line((f"and {ranks} in {count(len(hidden), 'other place')}", "dim"), indent=4)


def _remedy(sheet: Sheet, remedy: Remedy, detail: _Detail, indent: int = 2) -> None:
    style: Style = "green" if remedy.verified or remedy.applied else "bold"
    label = (f"{wording.remedy_title(remedy)}: ", style)
    sheet.prose(label, remedy.summary, indent=indent, hang=2, most=detail.advice_lines)
    lines = wording.shell_lines(remedy)
    if detail.shell_lines is not None and len(lines) > detail.shell_lines:
        # Half of a remedy would not work, so join the settings before giving up on any.
        settings = [line.removeprefix("export ") for line in lines[: len(remedy.env)]]
        exports = [" ".join(["export", *settings])] if settings else []
        lines = exports + lines[len(settings) :]
        if len(lines) > detail.shell_lines:
            lines = [*exports, "# the command is in the full report"]
    for line in lines:
        sheet.line((line, "cyan"), indent=indent + 4)
    if remedy.cost:
        sheet.prose((f"Cost: {remedy.cost}", "dim"), indent=indent + 2, most=detail.advice_lines)


def _other_findings(sheet: Sheet, report: Report, detail: _Detail) -> None:
    """Further findings in full while there is room. The rest, and the warnings, get a line each."""
    for finding in report.findings[1 : detail.in_full]:
        sheet.gap()
        sheet.line(("Also: ", _COLOURS[report.status]), (finding.cause, "bold"), (_qualifier(finding), "dim"))
        _finding(sheet, finding, detail)
    others = [("Also", finding) for finding in report.findings[detail.in_full :]]
    others += [("Warning", finding) for finding in report.warnings]
    if others:
        sheet.gap()
    for word, finding in others[: detail.others]:
        sheet.prose(
            (f"{word}: {finding.cause}: ", "yellow"), finding.summary, hang=2, most=detail.advice_lines
        )
        if report.command != "run" and finding.remedies:
            _remedy(sheet, wording.best_first(finding.remedies)[0], detail, indent=4)
    if hidden := others[detail.others :]:
        sheet.line((f"and {len(hidden)} more: {name_some(f.cause for _, f in hidden)}", "dim"))


def _attempts(sheet: Sheet, report: Report, detail: _Detail) -> None:
    """The latest ones, as a table."""
    columns, rows = tables.attempt_table(report.attempts)
    if not (rows and detail.attempts):
        return
    shown = [[clip(inert(cell), _LONGEST_NOISE) for cell in row] for row in rows[-detail.attempts :]]
    widths = [max(map(len, column)) for column in zip(columns, *shown, strict=True)]
    header, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *shown))
    sheet.gap()
    sheet.line((header, "bold"))
    if earlier := len(rows) - len(shown):
        sheet.line((f"({earlier} earlier)", "dim"))
    for line in lines:
        sheet.line(line)


def _noise(sheet: Sheet, report: Report, detail: _Detail) -> None:
    if not (report.noise and detail.noise):
        return
    sheet.gap()
    sheet.line(("Safe to ignore:", "bold"))
    for noise in report.noise[: detail.noise]:
        times = f" ({noise.count:,} times)" if noise.count > 1 else ""
        sheet.prose(noise.reason + times, indent=4)
        quote = _place(noise.evidence) + clip(noise.evidence.text.strip(), _LONGEST_NOISE)
        sheet.line((quote, "dim"), indent=6)
    if hidden := report.noise[detail.noise :]:
        sheet.line((f"and {len(hidden)} more, which --report lists", "dim"), indent=4)


def _checks(sheet: Sheet, report: Report) -> None:
    variants: dict[tuple[str, str], list[Check]] = {}
    for check in tables.merge_checks(report.checks):
        variants.setdefault((check.name, check.outcome), []).append(check)
    outcomes = max((len(outcome) for _, outcome in variants), default=0) + 2
    names = max((len(inert(name)) for name, _ in variants), default=0) + 2
    everyone = {host for check in report.checks for host in check.hosts} | {h.name for h in report.hosts}
    for (name, outcome), checks in variants.items():
        shown = (
            checks if len(checks) <= _MOST_VARIANTS else checks[: 1 if outcome == "ok" else _MOST_VARIANTS]
        )
        details = [
            f"{name_some(check.hosts, 3)}: {check.detail}".removesuffix(": ")
            if check.hosts and set(check.hosts) != everyone
            else check.detail
            for check in shown
        ]
        if hidden := {host for check in checks[len(shown) :] for host in check.hosts}:
            details[-1] += f" (and {count(len(hidden), 'more host')})"
        sheet.prose(
            (outcome.ljust(outcomes), _COLOURS[outcome]),
            inert(name).ljust(names),
            ("\n".join(details), "dim" if outcome in ("ok", "not checked") else ""),
            hang=outcomes + names,
        )


def _routes(sheet: Sheet, report: Report) -> None:
    routes = tables.bad_routes(report.routes)
    if routes:
        sheet.gap()
    for route in routes[:_MOST_ROUTES]:
        text = f"{route.source} -> {route.target}" + (f": {route.detail}" if route.detail else "")
        sheet.prose((f"Route {route.outcome}: ", _COLOURS[route.outcome]), text, hang=2)
    if hidden := routes[_MOST_ROUTES:]:
        sheet.line((f"and {len(hidden)} more, which --report lists", "dim"))


def _bandwidth(sheet: Sheet, report: Report) -> None:
    """The measurements that no check has quoted already."""
    quoted = " ".join(check.detail for check in report.checks)
    sheet.gap()
    for sweep in tables.sweeps(report.measurements):
        for backend, points in sweep.series.items():
            if not any(f" {bandwidth(point.busbw)}" in quoted for point in points.values()):
                peak = f"{sweep.peak(backend)} ({sweep.collective} on {backend})"
                sheet.line(("Bus bandwidth: ", "bold"), peak)


def _benchmark(sheet: Sheet, report: Report) -> None:
    for name, value in report.facts.items():
        if name != RUN_DIRECTORY:
            sheet.line((f"# {name}: {value}", "dim"), indent=0)
    for sweep in tables.sweeps(report.measurements):
        sheet.gap()
        for line in tables.sweep_lines(sweep):
            sheet.line((line, "bold" if line.startswith("#") else ""), indent=0)
