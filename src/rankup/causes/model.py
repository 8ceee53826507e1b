"""The shape of a catalogue entry."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankup.causes.advice import Facts
from rankup.report import Remedy


@dataclass(frozen=True)
class Cause:
    """One reason why jobs fail. `title` completes "the job failed because..."."""

    id: str
    title: str
    about: str
    advise: Callable[[Facts], Iterable[Remedy]]
