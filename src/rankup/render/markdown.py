"""A report as a bug report to paste: versions, topology, settings and the relevant log.

Log text goes in fenced blocks. In a sentence, each word that could be markup goes in a code span, which
also keeps GitHub from turning `#16` into a link to an issue, or `@name` into a message to a stranger.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rankup.phrases import clip, count, inert, inert_lines, name_numbers, name_some
from rankup.render import tables, wording
from rankup.report import Evidence, Finding, Report
from rankup.version import __version__

LONGEST = 65_536  # GitHub refuses a longer issue or comment.

_MOST_VALUES = 4
_MOST_LINES = 120
_LONGEST_TEXT = 2000
_WORD = re.compile(r"`([^`]+)`(?=[.,;:)]*(?: |$))|[^ ]+")
_MARKUP = re.compile(r"[\\`*\[\]<>&~$@#|]|(?<![^\W_])_|_(?![^\W_])|://|www\.|:\w+:")
_BLOCK_START = re.compile(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))")


def format_markdown(report: Report) -> str:
    """The whole report if it can be pasted, else with ever shorter lists."""
    for most in (40, 16, 8, 4, 2, 1):
        text = "\n\n".join(filter(None, _blocks(report, most))) + "\n"
        if len(text) <= LONGEST:
            break
    return text


def _blocks(report: Report, most: int) -> Iterator[str]:
    yield f"## rankup {report.command}: {report.status}: {_text(wording.headline(report))}"
    if size := wording.job_size(report):
        yield f"This report covers {size}."
    findings = [("Also" if index else "Root cause", each) for index, each in enumerate(report.findings)]
    findings += [("Warning", each) for each in report.warnings]
    for title, finding in findings[:most]:
        yield from _finding(title, finding, most)
    yield _left_out(findings, most)
    if report.exclude:
        yield f"To do without the weak nodes, give Slurm:\n{_fenced([wording.exclusion(report)], 'sh')}"
    for title, blocks in (
        ("Attempts", _attempts(report, most)),
        ("Environment", _environment(report, most)),
        ("Topology", _topology(report, most)),
        ("How far each rank got", _progress(report, most)),
        ("Checks", _checks(report, most)),
        ("The slowest parts", _speeds(report, most)),
        ("Bandwidth", (_fenced(tables.sweep_lines(each)) for each in tables.sweeps(report.measurements))),
        ("Safe to ignore", _noise(report, most)),
    ):
        if body := list(filter(None, blocks)):
            yield from (f"### {title}", *body)
    yield f"_Written by rankup {__version__}._"


def _finding(title: str, finding: Finding, most: int) -> Iterator[str]:
    yield f"### {title}: {_text(finding.cause)} ({finding.confidence})"
    yield _paragraph(finding.summary)
    if culprits := wording.culprits(finding):
        yield f"**At fault:** {_text(culprits)}"
    yield _fenced(inert_lines(finding.traceback))
    for evidence in finding.evidence[:most]:
        yield _quote(evidence)
    yield _left_out(finding.evidence, most)
    for remedy in wording.best_first(finding.remedies)[:most]:
        yield f"**{wording.remedy_title(remedy)}:** {_paragraph(remedy.summary)}"
        yield _fenced(wording.shell_lines(remedy), "sh")
        if remedy.cost:
            yield f"Cost: {_paragraph(remedy.cost)}"


def _quote(evidence: Evidence) -> str:
    lines = [f"{'>' if marked else ' '} {text}" for text, marked in wording.in_context(evidence)]
    place = f"{_code(inert(wording.place(evidence)))}\n" if evidence.source else ""
    return place + _fenced(lines if len(lines) > 1 else [lines[0][2:]])


def _attempts(report: Report, most: int) -> Iterator[str]:
    columns, rows = tables.attempt_table(report.attempts)
    if earlier := rows[:-most]:
        yield f"_{len(earlier):,} earlier ones are in the JSON report._"
    yield _table(columns, rows[-most:], most)


def _environment(report: Report, most: int) -> Iterator[str]:
    rows, blocks = [], []
    for fact in tables.environment(report):
        values = list(fact.values.items())
        shown = values[: min(most, _MOST_VALUES)]
        for value, hosts in shown:
            where = name_some(hosts) if fact.differs else "all" if hosts else ""
            if "\n" in value:
                title = f"{fact.name} on {where}:" if fact.differs else f"{fact.name}:"
                blocks.append(f"{_paragraph(title)}\n{_fenced(inert_lines(value))}")
            else:
                rows.append((fact.name, value, where))
        if hidden := values[len(shown) :]:
            hosts = [host for _, each in hidden for host in each]
            rows.append((fact.name, count(len(hidden), "other value"), name_some(hosts, 2)))
    yield _table(("Name", "Value", "Hosts"), rows, most * 8)
    yield from blocks[:most]


def _topology(report: Report, most: int) -> Iterator[str]:
    ranks: dict[str, list[int]] = {}
    for rank in report.ranks:
        if rank.host:
            ranks.setdefault(rank.host, []).append(rank.rank)
    blamed = {host for finding in report.findings for host in finding.hosts}
    hosts = sorted(ranks, key=lambda host: host not in blamed)
    yield _table(
        ("Host", "Ranks"), [(host, name_numbers("rank", ranks[host])) for host in hosts], min(most, 16)
    )
    broken: dict[str, list[str]] = {}
    for link in report.links:
        if link.broken:
            broken.setdefault(link.transport, []).append(f"rank {link.source} to {link.target}")
    transports = Counter(link.transport for link in report.links)
    rows = [(name, str(links), name_some(broken.get(name, ()))) for name, links in transports.items()]
    yield _table(("Transport", "Links", "Broken"), rows, most)
    if report.routes:
        passed = sum(route.outcome == "ok" for route in report.routes)
        yield f"Routes between hosts: {passed:,} of {len(report.routes):,} passed."
    routes = [
        (each.source, each.target, each.outcome, each.detail) for each in tables.bad_routes(report.routes)
    ]
    yield _table(("From", "To", "Outcome", "Detail"), routes, most)


def _progress(report: Report, most: int) -> Iterator[str]:
    if any(rank.phase for rank in report.ranks):
        rows = [(name_numbers("rank", stage.ranks), stage.phase) for stage in tables.stages(report.ranks)]
        yield _table(("Ranks", "Reached"), rows, most)
    stacks = wording.suspects_first(report)
    for stack in stacks[:most]:
        frames = [line for frame in stack.frames for line in inert_lines(frame)]
        yield f"Stack of {name_numbers('rank', stack.ranks)}, innermost call last:\n{_fenced(frames)}"
    yield _left_out(stacks, most)


def _checks(report: Report, most: int) -> Iterator[str]:
    rows = [(c.name, c.outcome, c.detail, name_some(c.hosts)) for c in tables.worst_first(report.checks)]
    yield _table(("Check", "Outcome", "Detail", "Hosts"), rows, most * 2)


def _speeds(report: Report, most: int) -> Iterator[str]:
    rows = [
        (wording.part(each), wording.against_peers(each), "slow" if each.slow else "")
        for each in tables.slowest_first(report.speeds)
    ]
    yield _table(("Part", "Speed", "Verdict"), rows, min(most, 16))


def _noise(report: Report, most: int) -> Iterator[str]:
    for noise in report.noise[:most]:
        yield _paragraph(noise.reason) + (f" ({noise.count:,} times)" if noise.count > 1 else "")
        yield _quote(Evidence(noise.evidence.source, noise.evidence.line, noise.evidence.text))
    yield _left_out(report.noise, most)


def _left_out(items: Sequence[object], most: int) -> str:
    return f"_{len(items) - most:,} more are in the JSON report._" if len(items) > most else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], most: int) -> str:
    """Columns that are empty in every row are dropped."""
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    if not used:
        return ""

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    head, *body = (line(_text(row[index]) for index in used) for row in (header, *rows[:most]))
    return "\n".join((head, line("---" for _ in used), *body, "", _left_out(rows, most))).rstrip()


def _paragraph(text: str) -> str:
    lines = (_text(line) for line in inert_lines(clip(text, _LONGEST_TEXT)) if line.strip())
    return "  \n".join(_BLOCK_START.sub(r"\1\\\2", line) for line in lines)


def _text(text: str) -> str:
    def disarm(word: re.Match[str]) -> str:
        return _code(word[1] or word[0]) if _MARKUP.search(word[0]) else word[0]

    return _WORD.sub(disarm, inert(clip(text, _LONGEST_TEXT)).strip())


def _code(text: str) -> str:
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}" if len(ticks) > 1 else f"`{text}`"


def _fenced(lines: Sequence[str], language: str = "text") -> str:
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines = [*lines[:half], f"... {len(lines) - 2 * half:,} lines left out ...", *lines[-half:]]
    body = "\n".join(inert(line if language == "sh" else clip(line, _LONGEST_TEXT)) for line in lines)
    fence = "`" * max(3, _longest_ticks(body) + 1)
    return f"{fence}{language}\n{body}\n{fence}" if lines else ""


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
