"""A long traceback, cut to the job's own frames and its last lines."""

from __future__ import annotations

import re

from rankup.phrases import clip, count, inert_lines

_SHORT = 12  # lines; such a traceback is shown whole
_OWN_FRAMES = 3
_MESSAGE_LINES = 4
_LONGEST_LINE = 400
_FRAME = re.compile(r'\s*File ".*", line \d')
_LIBRARY = re.compile(
    r"(?:site|dist)-packages|[/\\]lib[/\\]python[\d.]+[/\\]|^<|torchinductor_|[/\\]rankup[/\\]inprocess[/\\]"
)


def shorten(traceback: str) -> list[str]:
    """The lines to show. Of a chain of exceptions, that is the last."""
    lines = inert_lines(traceback)
    starts = [index for index, line in enumerate(lines) if _FRAME.match(line)]
    if len(lines) <= _SHORT:
        return lines
    if not starts:
        return _first_of(lines, _SHORT)
    frames = [lines[start:end] for start, end in zip(starts, [*starts[1:], len(lines)], strict=True)]
    message = _message(frames[-1])
    frames[-1] = frames[-1][: len(frames[-1]) - len(message)]
    own = [
        index for index, frame in enumerate(frames[:-1]) if not _LIBRARY.search(frame[0].partition('"')[2])
    ]
    kept = [*(own or range(len(frames) - 1))[-_OWN_FRAMES:], len(frames) - 1]
    shown, following = lines[: min(starts[0], 1)], 0
    for index in kept:
        if index > following:
            shown.append(f"  ... {count(index - following, 'frame')}")
        shown += [line for line in frames[index][:2] if line.startswith(" ") or line is frames[index][0]]
        following = index + 1
    return [*(clip(line, _LONGEST_LINE) for line in shown), *_first_of(message, _MESSAGE_LINES)]


def _message(last_frame: list[str]) -> list[str]:
    """The exception begins at the first line that is indented less than the frame, or else is the last."""
    indent = max(_indent(last_frame[0]), 1)
    outdented = (index for index, line in enumerate(last_frame) if index and _indent(line) < indent)
    return last_frame[next(outdented, max(len(last_frame) - 1, 1)) :]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _first_of(lines: list[str], most: int) -> list[str]:
    """The end of a wrapper's message often has the error that it wraps, so the last line stays."""
    if len(lines) > most:
        lines = [*lines[: most - 2], f"... {count(len(lines) - most + 1, 'line')}", lines[-1]]
    return [clip(line, _LONGEST_LINE) for line in lines]
