"""Past runs and blamed hosts as two tables."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from rankup.live.history import History, PastRun
from rankup.phrases import count, duration, name_some
from rankup.render.columns import add_table
from rankup.render.sheet import Sheet, Span, Style

_MOST_ROWS = 20
_COLOURS: dict[str, Style] = {"ok": "green", "repaired": "green", "failed": "red", "unfinished": "yellow"}


def format_history(history: History, parent: Path, *, colour: bool = False) -> str:
    sheet = Sheet()
    if not history.runs:
        sheet.line(f"There are no runs in {parent}.", indent=0)
        return sheet.text(colour)
    headings = ("STARTED", "TOOK", "HOSTS", "ATTEMPTS", "STATUS", "CAUSE", "DIRECTORY")
    _table(sheet, headings, [_run_row(run) for run in history.runs], "earlier run")
    sheet.gap()
    rows: list[Sequence[Span]] = [
        (
            (each.host, "bold"),
            (str(each.failures), ""),
            (str(each.runs), ""),
            (f"{each.last:%Y-%m-%d %H:%M}", ""),
            (", ".join(f"{cause} x{times}" for cause, times in each.causes.items()), ""),
        )
        for each in history.hosts
    ]
    if rows:
        _table(sheet, ("HOST", "AT FAULT", "RUNS", "LAST", "CAUSES"), rows, "other host")
    else:
        sheet.line("No host has been at fault.", indent=0)
    sheet.gap()
    sheet.line((f"For one run: rankup explain {parent}/DIRECTORY", "dim"), indent=0)
    return sheet.text(colour)


def _run_row(run: PastRun) -> Sequence[Span]:
    at_fault = name_some(run.blames[-1].hosts, 2) if run.blames and run.status == "failed" else ""
    return (
        (f"{run.started:%Y-%m-%d %H:%M}", ""),
        ("" if run.seconds is None else duration(run.seconds), ""),
        (str(len(run.hosts)), ""),
        (str(run.attempts), ""),
        (run.status, _COLOURS.get(run.status, "")),
        (f"{run.cause} on {at_fault}" if at_fault else run.cause, ""),
        (os.path.basename(run.directories[0]), "dim"),
    )


def _table(sheet: Sheet, headings: Sequence[str], rows: list[Sequence[Span]], rest: str) -> None:
    add_table(sheet, headings, rows[:_MOST_ROWS])
    if hidden := rows[_MOST_ROWS:]:
        sheet.line((f"and {count(len(hidden), rest)}, which --json lists", "dim"), indent=0)
