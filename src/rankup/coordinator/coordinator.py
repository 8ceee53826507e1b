"""Joins the state, the policy and those who listen."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rankup.coordinator import policy
from rankup.job import fold
from rankup.job.events import (
    Action,
    CollectProfiles,
    Entry,
    Event,
    Exclude,
    Finish,
    KillRanks,
    SharedAction,
    TakeSnapshots,
)
from rankup.job.nodes import Role
from rankup.job.state import JobState

# It gets each entry, and the state after it. It must not block, and must change nothing.
Observer = Callable[[Entry, JobState], None]
# More actions than this at one moment mean a policy that goes in circles.
_MOST_ACTIONS = 1000


class Coordinator:
    def __init__(self, state: JobState, on_fault: Callable[[Exception], None]) -> None:
        """`on_fault` hears of an observer that has raised, which is then dropped."""
        self.state = state
        self.observers: list[Observer] = []
        self._on_fault = on_fault

    def record(self, at: float, node: int, what: Event | Action) -> None:
        entry = Entry(at, node, what)
        fold.apply(self.state, entry)
        for observer in tuple(self.observers):
            try:
                observer(entry, self.state)
            except Exception as error:
                self.observers.remove(observer)
                self._on_fault(error)

    def decisions(self, now: float) -> Iterator[Action]:
        """What is due now. Each is recorded before it is given out."""
        for _ in range(_MOST_ACTIONS):
            if (action := policy.decide(self.state, now)) is None:
                return
            self.record(now, self.state.here, action)
            yield action
        raise RuntimeError(f"the policy repeats itself: {type(action).__name__}")


def audience(state: JobState, action: SharedAction) -> list[int]:
    """The nodes that must hear of node 0's `action`, which has been folded into `state`."""
    if isinstance(action, (TakeSnapshots, CollectProfiles, KillRanks)):
        return state.active
    if isinstance(action, Finish):
        return list(state.nodes)
    named = action.nodes if isinstance(action, Exclude) else ()
    return [
        node for node, each in state.nodes.items() if each.role in (Role.ACTIVE, Role.SPARE) or node in named
    ]
