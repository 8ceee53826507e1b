"""How every format words and orders the parts of a report."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from rankup.phrases import clip, count, inert, inert_lines, name_numbers, name_some, part_speed
from rankup.report import Attempt, Evidence, Finding, Remedy, Report, Speed, Stack

# Users' scripts and stored reports know the fact by this name.
RUN_DIRECTORY = "run folder"

_LONGEST_LINE = 2000
_REMEDY_KINDS = {"workaround": "Workaround", "fix": "Fix", "confirm": "To confirm"}
_ALL_CLEAR = {
    "run": "the job finished",
    "check": "no check failed",
    "explain": "no failure found",
    "attach": "the job is making progress",
    "bench": "the benchmark finished",
}


def headline(report: Report) -> str:
    """The root cause, or else what went well."""
    if report.findings:
        return report.cause
    if report.status == "ok" and len(report.attempts) > 1:
        return f"{_ALL_CLEAR[report.command]}, on attempt {report.attempts[-1].number}"
    if report.status == "ok" and "idle" in report.facts:
        return "the job waits for requests"
    if report.status == "ok":
        return _ALL_CLEAR[report.command]
    return "no cause was recorded"


def culprits(finding: Finding | Attempt) -> str:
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


def natural_order(name: str) -> str:
    """A key that puts node2 before node10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def part(speed: Speed) -> str:
    """`CPU of node1`, `GPU 2 of node1`, `node1 to node3`."""
    if speed.kind == "link" and len(speed.hosts) > 1:
        return " to ".join(speed.hosts) + (f", from GPU {speed.gpus[0]}" if speed.gpus else "")
    return f"{' to '.join(f'GPU {number}' for number in speed.gpus) or 'CPU'} of {''.join(speed.hosts)}"


def against_peers(speed: Speed) -> str:
    own = part_speed(speed.kind, speed.value)
    return f"{own}; its peers {part_speed(speed.kind, speed.peers)}" if speed.peers else own


def exclusion(report: Report) -> str:
    """The option for sbatch, salloc or srun."""
    return f"--exclude={shlex.quote(','.join(report.exclude))}" if report.exclude else ""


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
