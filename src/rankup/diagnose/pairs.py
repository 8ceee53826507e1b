"""Which end is at fault when transfers between pairs of hosts fail."""

from __future__ import annotations

from collections.abc import Iterable


def common_end(pairs: Iterable[tuple[str, str]]) -> str:
    """The one host that all of several pairs share, or nothing. A single pair shows neither end."""
    distinct = {frozenset(pair) for pair in pairs}
    shared = frozenset.intersection(*distinct) if len(distinct) > 1 else frozenset()
    return min(shared) if len(shared) == 1 else ""
