"""Lines of text for a terminal or a pipe: colour, wrapping, and a stream that cannot encode everything."""

from __future__ import annotations

import os
import textwrap
from dataclasses import dataclass, field
from typing import Literal, TextIO

from rankup.phrases import inert, inert_lines

Style = Literal["", "bold", "dim", "red", "yellow", "green", "cyan"]
Span = tuple[str, Style]

_RICH_STYLES = {"red": "bold red", "yellow": "bold yellow", "green": "bold green"}
_WIDEST_PROSE = 110
_NARROWEST_PROSE = 24


def terminal_width(stream: TextIO) -> int | None:
    """The columns of `stream`, or None if it is no terminal that understands escape sequences."""
    try:
        if not stream.isatty() or os.environ.get("TERM") == "dumb":
            return None
        return os.get_terminal_size(stream.fileno()).columns or 80
    except (OSError, ValueError):
        return None


def wants_colour(stream: TextIO) -> bool:
    return terminal_width(stream) is not None and not os.environ.get("NO_COLOR")


def write(text: str, stream: TextIO) -> None:
    """Write in one piece, so that other processes' output does not land in the middle."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _paint(text: str, style: Style) -> str:
    import rich.style  # only a terminal needs it

    return rich.style.Style.parse(_RICH_STYLES.get(style, style)).render(text)


def _styled(spans: tuple[str | Span, ...]) -> list[Span]:
    return [(span, "") if isinstance(span, str) else span for span in spans]


@dataclass
class Sheet:
    """Collects lines, and makes all text inert on the way in.

    Without a `width` nothing is wrapped, so that grep finds a whole sentence in a job's log.
    """

    width: int | None = None
    lines: list[list[Span]] = field(default_factory=list)

    def line(self, *spans: str | Span, indent: int = 2) -> None:
        """Add one line that is never wrapped: it may be pasted or searched for."""
        self.lines.append([(" " * indent, ""), *((inert(text), style) for text, style in _styled(spans))])

    def prose(self, *spans: str | Span, indent: int = 2, hang: int = 0, most: int | None = None) -> None:
        """Add the last span as a paragraph of at most `most` lines. Spans before it are its label."""
        *label, (text, style) = _styled(spans)
        taken = sum(len(part) for part, _ in label) - hang
        rows: list[str] = []
        for paragraph in inert_lines(text) or [""]:
            rows += self._wrap(paragraph, indent + hang, 0 if rows else taken)
        if most is not None and len(rows) > most:
            rows = [*rows[: most - 1], rows[most - 1] + " ..."]
        self.line(*label, (rows[0], style), indent=indent)
        for row in rows[1:]:
            self.line((row, style), indent=indent + hang)

    def _wrap(self, text: str, margin: int, taken: int) -> list[str]:
        if self.width is None:
            return [text]
        room = max(min(self.width, _WIDEST_PROSE) - margin - 4, _NARROWEST_PROSE)
        rows = textwrap.wrap(
            text, room, initial_indent=" " * taken, break_long_words=False, break_on_hyphens=False
        )
        return [rows[0][max(taken, 0) :], *rows[1:]] if rows else [""]

    def gap(self) -> None:
        if self.lines and self.lines[-1]:
            self.lines.append([])

    def text(self, colour: bool) -> str:
        rows = (
            "".join(_paint(text, style) if colour and style else text for text, style in line).rstrip()
            for line in self.lines
        )
        return "\n".join(rows).rstrip("\n") + "\n"
