"""Runs of whole lines in a block of bytes."""

from __future__ import annotations

Span = tuple[int, int]

_LONGEST_NEIGHBOUR = 16 << 10


def back(text: bytes, offset: int, lines: int, floor: int) -> int:
    """The offset so many lines before this one, and not before `floor`."""
    for _ in range(lines):
        if offset <= floor:
            break
        start = text.rfind(b"\n", floor, offset - 1) + 1 or floor
        if offset - start > _LONGEST_NEIGHBOUR:
            break
        offset = start
    return offset


def forward(text: bytes, offset: int, lines: int) -> int:
    """The offset so many lines after this one."""
    for _ in range(lines):
        end = text.find(b"\n", offset) + 1 or len(text)
        if end - offset > _LONGEST_NEIGHBOUR:
            break
        offset = end
    return offset


def merged(spans: list[Span]) -> list[Span]:
    """In order, and with those that touch made one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
