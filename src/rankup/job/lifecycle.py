"""A life cycle: an enum of states, and the one table of the transitions between them.

The tables in docs/architecture.md are printed from these.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Generic, TypeVar

S = TypeVar("S", bound=Enum)


class IllegalTransitionError(RuntimeError):
    """A change of state that the table does not list, which is a fault in rankup."""


@dataclass(frozen=True)
class Lifecycle(Generic[S]):
    """For each state, the states that can follow it and when they do. A final state has an empty row."""

    name: str
    transitions: Mapping[S, Mapping[S, str]]

    def __post_init__(self) -> None:
        states = type(next(iter(self.transitions)))
        if missing := [state.name for state in states if state not in self.transitions]:
            raise ValueError(f"the table of {self.name} states has no row for {', '.join(missing)}")

    def allows(self, old: S, new: S) -> bool:
        return new in self.transitions[old]

    def move(self, old: S, new: S) -> S:
        """Return `new`, if it can follow `old`."""
        if not self.allows(old, new):
            raise IllegalTransitionError(f"{self.name}: {new.name} cannot follow {old.name}")
        return new

    def markdown(self) -> str:
        rows = ["| State | Next | When |", "|---|---|---|"]
        for old, row in self.transitions.items():
            cells = [f"`{new.name}` | {when}" for new, when in row.items()] or ["| It is final"]
            rows += [f"| `{old.name}` | {cells[0]} |", *(f"| | {cell} |" for cell in cells[1:])]
        return "\n".join(rows)
