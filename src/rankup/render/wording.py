"""The phrases that every format shares, and the rule that keeps a log's text harmless."""

from __future__ import annotations

import shlex
import unicodedata
from collections.abc import Iterable, Sequence

from rankup.report import Evidence, Finding, Remedy, Report, Stack, name_numbers

RUN_FOLDER = "run folder"

_LONGEST_LINE = 2000
_REMEDY_KINDS = {"workaround": "Workaround", "fix": "Fix", "confirm": "To confirm"}
_ALL_CLEAR = {
    "run": "the job finished",
    "check": "no check failed",
    "explain": "no failure found",
    "bench": "the benchmark finished",
}


def inert(text: str) -> str:
    """Return `text` as one line that cannot move the cursor, change colours or reorder its neighbours.

    Control, bidirectional and invisible characters are spelt out, as in `\\x1b`. So are line breaks.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _spell(char) for char in text.expandtabs(4))


def _spell(char: str) -> str:
    return " " if unicodedata.category(char) == "Zs" else ascii(char)[1:-1]


def inert_lines(text: str) -> list[str]:
    """The lines of a field that may have several, such as a traceback."""
    text = text.replace("\r\n", "\n").strip("\n")
    return [inert(line) for line in text.split("\n")] if text else []


def clip(text: str, most: int) -> str:
    """Shorten from the middle: a log line starts with who spoke, and ends with what went wrong."""
    if len(text) <= most:
        return text
    head = (most - 5) // 2
    return f"{text[:head]} ... {text[head + 5 - most :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def name_some(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def byte_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def bandwidth(gigabytes_per_second: float) -> str:
    digits = ",.0f" if gigabytes_per_second >= 100 else ".3g"
    return f"{gigabytes_per_second:{digits}} GB/s"


def headline(report: Report) -> str:
    """The root cause, or else what went well."""
    if report.findings:
        return report.cause
    if report.status == "ok":
        return _ALL_CLEAR[report.command]
    return "no cause was recorded"


def culprits(finding: Finding) -> str:
    """Who is at fault: `ranks 0, 9 on node1`. Empty if the finding does not say."""
    ranks = name_numbers("rank", finding.ranks) if finding.ranks else ""
    return " on ".join(filter(None, (ranks, name_some(finding.hosts))))


def job_size(report: Report) -> str:
    """`16 ranks on 2 hosts`, as far as the report knows."""
    hosts = {host.name for host in report.hosts} | {rank.host for rank in report.ranks if rank.host}
    sizes = ((len(report.ranks), "rank"), (len(hosts), "host"))
    return " on ".join(count(number, noun) for number, noun in sizes if number)


def ranks_at_fault(report: Report) -> set[int]:
    return {rank for finding in report.findings for rank in finding.ranks}


def suspects_first(report: Report) -> list[Stack]:
    """The stacks of the ranks at fault, then the others from the most common down."""
    at_fault = ranks_at_fault(report)
    return sorted(report.stacks, key=lambda stack: (at_fault.isdisjoint(stack.ranks), -len(stack.ranks)))


def place(evidence: Evidence) -> str:
    return f"{evidence.source}:{evidence.line}" if evidence.line else evidence.source


def in_context(evidence: Evidence) -> list[tuple[str, bool]]:
    """The line and its neighbours, each with whether it is the evidence.

    Neighbours have no numbers: in a log that lost its newlines, they share the evidence's.
    """
    texts = (*evidence.before, evidence.text, *evidence.after)
    return [(inert(clip(text, _LONGEST_LINE)), i == len(evidence.before)) for i, text in enumerate(texts)]


def remedy_kind(remedy: Remedy) -> str:
    return _REMEDY_KINDS[remedy.kind]


def remedy_state(remedy: Remedy) -> str:
    """Whether a remedy was put to the test. Advice that sets nothing has no such state."""
    if remedy.applied:
        return "verified and applied" if remedy.verified else "applied, not verified"
    if remedy.verified:
        return "verified"
    return "not verified" if remedy.env and remedy.kind != "confirm" else ""


def remedy_title(remedy: Remedy) -> str:
    state = remedy_state(remedy)
    return remedy_kind(remedy) + (f" ({state})" if state else "")


def best_first(remedies: Sequence[Remedy]) -> list[Remedy]:
    """What was applied, then what was proven, then the rest in the order given."""
    return sorted(remedies, key=lambda remedy: (not remedy.applied, not remedy.verified))


def shell_lines(remedy: Remedy) -> list[str]:
    """What to paste into a shell."""
    exports = [f"export {shlex.quote(name)}={shlex.quote(value)}" for name, value in remedy.env.items()]
    return [*map(inert, exports), *inert_lines(remedy.command)]
