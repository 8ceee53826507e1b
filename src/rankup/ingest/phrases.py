"""Finds which of many fixed phrases a line or a block holds.

Logs repeat themselves with other numbers. So a line is reduced to its *shape*, which has no digits (decimal
or hexadecimal), spaces or capitals, and the phrases that a shape may hold are remembered. That needs no
compiling, which keeps small logs quick. Blocks of a large log go to Hyperscan.

A phrase may begin or end inside a word, since pastes and ranks that share a stream run lines together.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any

from rankup.errors import UsageError

_LOWER = bytes(range(256)).lower()
_VARYING = b"0123456789abcdefABCDEF \t"
_LONGEST_REMEMBERED = 400
_LONGEST_PHRASE = 60
_SHORTEST_CUT = 8
_NO_HYPERSCAN = (
    "reading logs this large needs the package hyperscan, which has wheels only for x86-64 and Arm64; "
    "install it, or give the part of the log around the first error"
)


def shape(text: bytes) -> bytes:
    """What the repetitions of a line have in common."""
    return text.translate(_LOWER, _VARYING)


def squeeze(text: str) -> str:
    """The form in which phrases are compared. Wrapping and pasting add and lose spaces."""
    return text.lower().replace(" ", "")


def ending_unlike(phrase: str, common: str) -> str:
    """Enough of `phrase` to find it by. Hyperscan stops to look wherever the last letters of one occur."""
    ends = range(len(phrase), _SHORTEST_CUT - 1, -1)
    return next((phrase[:end] for end in ends if phrase[end - 4 : end].lower() not in common), phrase)


class Phrases:
    """A set of phrases, each known by its index in `texts`. In a block, those in `exact` need their case."""

    def __init__(self, texts: Iterable[str], exact: Collection[str] = ()) -> None:
        self._exact = exact
        self.texts = tuple(dict.fromkeys(texts))
        self._squeezed = [squeeze(text) for text in self.texts]
        # Searching str is several times quicker than searching bytes.
        self._shapes = [shape(text.encode()).decode("latin-1") for text in self.texts]
        self._remembered = functools.lru_cache(maxsize=16384)(self._search)

    def in_line(self, text: str) -> list[int]:
        """The phrases that `text` holds."""
        if not (candidates := self._candidates(shape(text.encode(errors="replace")))):
            return []
        squeezed = squeeze(text)
        held = (index for index in candidates if self._squeezed[index] in squeezed)
        # "NaN in" is also in "in an in-place", once the spaces are gone.
        return [
            index
            for index in held
            if len(self._squeezed[index]) >= _SHORTEST_CUT or self.texts[index].lower() in text.lower()
        ]

    def run_across(self, first: str, second: str) -> bool:
        """Whether a phrase of several words begins in one line and ends in the next."""
        end, start = first[-_LONGEST_PHRASE:], second.lstrip()[:_LONGEST_PHRASE]
        found = {index for index in self.in_line(end + start) if len(self.texts[index]) >= 12}
        return bool(found and found.difference(self.in_line(end), self.in_line(start)))

    def in_block(self, block: bytes) -> list[tuple[int, int]]:
        """An offset in the line and the phrase, for each time that a line of `block` holds one."""
        found: list[tuple[int, int]] = []
        add = found.append
        self._database.scan(block, match_event_handler=lambda index, _, end, *__: add((end - 1, index)))
        return found

    def _candidates(self, line_shape: bytes) -> tuple[int, ...]:
        return (self._remembered if len(line_shape) <= _LONGEST_REMEMBERED else self._search)(line_shape)

    def _search(self, line_shape: bytes) -> tuple[int, ...]:
        holds = line_shape.decode("latin-1").__contains__
        return tuple(itertools.compress(itertools.count(), map(holds, self._shapes)))

    @functools.cached_property
    def _database(self) -> Any:
        try:
            import hyperscan
        except ImportError:
            raise UsageError(_NO_HYPERSCAN) from None
        database = hyperscan.Database()
        database.compile(
            expressions=[text.encode() for text in self.texts],
            ids=list(range(len(self.texts))),
            flags=[0 if text in self._exact else hyperscan.HS_FLAG_CASELESS for text in self.texts],
            literal=True,
        )
        return database
