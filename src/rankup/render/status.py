"""A running job on one screen, however large it is: alike ranks share a row, and the odd ones come first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rankup.live.status import JobStatus, RankStatus
from rankup.phrases import clip, count, duration, name_numbers
from rankup.render.columns import add_table
from rankup.render.sheet import Sheet, Span, Style
from rankup.report import Finding

_COLOURS: dict[str, Style] = {"running": "green", "stalled": "red"}
_MOST_ROWS, _FEWEST_ROWS, _MOST_OF_A_KIND = 16, 3, 3
# Before this, a pause between two collectives is not worth a word.
_A_PAUSE = 3.0


def format_status(
    status: JobStatus, *, width: int | None = None, height: int | None = None, colour: bool = False
) -> str:
    """With a `height`, the table of ranks is shortened until all fits."""
    sheet, below = Sheet(width), Sheet(width)
    state: Span = (status.state, _COLOURS.get(status.state, "yellow"))
    sheet.line((status.run.program, "bold"), " is ", state, (_whose(status), "dim"), indent=0)
    if figures := ", ".join(_figures(status)):
        sheet.prose(figures, indent=0)
    if status.reason:
        sheet.gap()
        sheet.prose((f"{status.reason.cause}: ", "red"), status.reason.summary, indent=0, hang=2, most=4)
    _add_footnotes(below, status)
    if status.ranks:
        room = height - len(sheet.lines) - len(below.lines) - 5 if height else _MOST_ROWS
        sheet.gap()
        _add_ranks(sheet, status, max(room, _FEWEST_ROWS))
    sheet.gap()
    sheet.lines += below.lines
    return sheet.text(colour)


def _whose(status: JobStatus) -> str:
    name = f"run {status.run.id}" if status.run.id else f"pid {status.run.pid}"
    return f"  {name}, up {duration(status.seconds)}"


def _figures(status: JobStatus) -> Iterable[str]:
    if status.ranks:
        hosts = {each.host for each in status.ranks}
        yield f"{count(len(status.ranks), 'rank')} on {count(len(hosts), 'host')}"
    if status.attempt:
        budget = f" ({status.restarts} of {count(status.max_restarts, 'restart')})"
        yield f"attempt {status.attempt}{budget if status.restarts else ''}"
    if status.state not in ("running", "stalled"):
        return
    if status.idle:
        yield "idle: it waits for requests"
    elif rate := status.collectives_per_second:
        yield f"{rate:{',.0f' if rate >= 100 else '.3g'}} collectives/s"
    if status.seconds_since_progress >= _A_PAUSE:
        yield f"no collective for {duration(round(status.seconds_since_progress))}"


def _add_ranks(sheet: Sheet, status: JobStatus, room: int) -> None:
    reason = status.reason if status.state == "stalled" else None
    blamed = {(reason.world, rank) for rank in reason.ranks} if reason else set()
    alike = defaultdict(list)
    for each in status.ranks:
        is_blamed = (each.world, each.rank) in blamed
        alike[is_blamed, each.world, each.state, each.waits_in, each.function, each.place].append(each)

    def oddness(ranks: list[RankStatus]) -> tuple[bool, bool, bool, int]:
        first = ranks[0]
        return (
            (first.world, first.rank) not in blamed,
            first.state == "running",
            bool(first.waits_in),
            -len(ranks),
        )

    groups = sorted(alike.values(), key=oddness)
    rows = [_row(ranks, (ranks[0].world, ranks[0].rank) in blamed) for ranks in groups[:room]]
    add_table(sheet, ("RANKS", "HOSTS", "PLACE", "STATE"), rows)
    if rest := groups[room:]:
        text = f"and {count(sum(map(len, rest)), 'rank')} at {count(len(rest), 'other place')}; see --json"
        sheet.line((text, "dim"), indent=0)


def _row(ranks: list[RankStatus], blamed: bool) -> Sequence[Span]:
    first, hosts = ranks[0], {each.host for each in ranks}
    numbers = name_numbers("rank", (each.rank for each in ranks), most=2).partition(" ")[2]
    state: Span = (first.state, "red" if blamed else "" if first.state == "running" else "yellow")
    if first.waits_in:
        state = (f"waits {duration(round(max(each.waited for each in ranks)))} in {first.waits_in}", state[1])
    elif first.idle and first.state == "running":
        state = ("idle", "")
    elif blamed and first.state == "running":
        state = ("holds up the job", "red")
    return (
        (
            f"{first.world} {numbers.replace(' and ', ' +').removesuffix(' more')}".lstrip(),
            "red" if blamed else "",
        ),
        (clip(first.host, 24) if len(hosts) == 1 else count(len(hosts), "host"), ""),
        (clip(f"{first.place} {first.function}", 44), ""),
        state,
    )


def _add_footnotes(sheet: Sheet, status: JobStatus) -> None:
    def add(label: str, style: Style, texts: Sequence[str]) -> None:
        for text in texts[:_MOST_OF_A_KIND]:
            sheet.prose((f"{label}: ", style), text, indent=0, hang=2, most=2)
        if rest := texts[_MOST_OF_A_KIND:]:
            sheet.line((f"  and {len(rest)} more; see --json", "dim"), indent=0)

    waits = [
        f"{name_numbers('rank', each.ranks, 3)} for {name_numbers('rank', each.waits_for, 3)}, in {each.call}"
        for each in status.waits
        if each.waits_for
    ]
    add("Waiting", "yellow", waits)
    add("Nodes", "yellow", _other_nodes(status))
    add("Repaired", "green", [_repair(each) for each in status.repairs])
    add("Warning", "yellow", [f"{each.cause}: {each.summary}" for each in status.warnings])
    add("Earlier", "dim", [f"{each.cause}: {each.summary}" for each in reversed(status.earlier)])
    add("Note", "cyan", status.notes)


def _other_nodes(status: JobStatus) -> list[str]:
    """Those that are not simply at work."""
    kinds = [
        (each.contact if each.role == "active" else each.role, each.host)
        for each in status.nodes
        if (each.role, each.contact) != ("active", "connected")
    ]
    example, times = dict(kinds), Counter(kind for kind, _ in kinds)
    parts = [
        f"{example[kind]} {kind}" if number == 1 else f"{number} {kind}" for kind, number in times.items()
    ]
    return [", ".join(parts)] if parts else []


def _repair(finding: Finding) -> str:
    return f"{finding.cause}: {' '.join(each.summary for each in finding.remedies if each.applied)}"
