"""The one rule for who is at fault where ranks or hosts disagree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V", bound=Hashable)


def minority(values: Mapping[K, V], tie_break: Callable[[V], tuple[int, ...]] = lambda _: ()) -> set[K]:
    """The keys whose value is not the most common one.

    Among equally common values, the one with the highest `tie_break` is right. If that leaves a tie, nobody
    is singled out.
    """
    weights = {value: (count, tie_break(value)) for value, count in Counter(values.values()).items()}
    heaviest = max(weights.values(), default=None)
    winners = [value for value, weight in weights.items() if weight == heaviest]
    return {key for key, value in values.items() if value != winners[0]} if len(winners) == 1 else set()
