"""Sizes, counts and lists as every message says them, and the rule that keeps a stranger's text harmless."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable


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


def print_note(text: str) -> None:
    """Tell the user what is going on. The text may come from another machine."""
    print(f"rankup: {inert(text)}", file=sys.stderr, flush=True)


def clip(text: str, most: int) -> str:
    """Shorten from the middle: a log line starts with who spoke, and ends with what went wrong."""
    if len(text) <= most:
        return text
    head = (most - 5) // 2
    return f"{text[:head]} ... {text[head + 5 - most :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {_plural(noun, number)}"


def _plural(noun: str, number: int) -> str:
    return noun if number == 1 else f"{noun}s"


def name_some(names: Iterable[str], most: int = 4) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:most]) + (f" and {len(unique) - most} more" if len(unique) > most else "")


def listing(words: Iterable[str], most: int = 4) -> str:
    """`a`, `a and b`, `a, b, c, d and 12 more`."""
    every = list(words)
    if len(every) > most + 1:
        every = [*every[:most], f"{len(every) - most} more"]
    return f"{', '.join(every[:-1])} and {every[-1]}" if len(every) > 1 else "".join(every)


def name_numbers(noun: str, numbers: Iterable[int], most: int = 8) -> str:
    """Name ranks or nodes briefly: `rank 1`, `ranks 0, 2`, `ranks 0-510, 512-1023`."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:most]]
    rest = sum(len(run) for run in runs[most:])
    return f"{_plural(noun, len(ordered))} {', '.join(parts)}" + (f" and {rest} more" if rest else "")


def byte_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def bandwidth(gigabytes_per_second: float) -> str:
    digits = ",.0f" if gigabytes_per_second >= 100 else ".3g"
    return f"{gigabytes_per_second:{digits}} GB/s"


def part_speed(kind: str, value: float) -> str:
    """Of a link, or else of a CPU or GPU."""
    return bandwidth(value) if kind == "link" else _flops(value)


def _flops(gigaflops: float) -> str:
    return (
        f"{float(f'{gigaflops / 1000:.3g}'):,g} TFLOP/s" if gigaflops >= 999.5 else f"{gigaflops:.3g} GFLOP/s"
    )


def duration(seconds: float) -> str:
    """In its two largest units: `2.5 s`, `40 s`, `3 min 20 s`, `2 d 5 h`."""
    if not 10 <= seconds < 1e12:
        return f"{round(seconds, 1):g} s"
    whole = round(seconds)
    parts = ((whole // 86400, "d"), (whole // 3600 % 24, "h"), (whole // 60 % 60, "min"), (whole % 60, "s"))
    first = next(index for index, (number, _) in enumerate(parts) if number)
    return " ".join(f"{number} {unit}" for number, unit in parts[first : first + 2] if number)
