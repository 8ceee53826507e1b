"""A table in a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.phrases import inert
from rankup.render.sheet import Sheet, Span


def add_table(sheet: Sheet, headings: Sequence[str], rows: Sequence[Sequence[Span]]) -> None:
    heading: Sequence[Span] = [(text, "bold") for text in headings]
    shown = [[(inert(text), style) for text, style in row] for row in (heading, *rows)]
    widths = [max(len(text) for text, _ in column) + 2 for column in zip(*shown, strict=True)]
    for row in shown:
        cells = [(text.ljust(width), style) for (text, style), width in zip(row[:-1], widths, strict=False)]
        sheet.line(*cells, row[-1], indent=0)
