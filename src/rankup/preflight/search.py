"""Finds a set of repairs with which the trial passes, and cuts it down.

A trial that hangs costs a whole deadline, so the order matters. The search follows the evidence first, and
keeps a repair that changes the failure, since one fault often hides another. When the evidence runs out it
tries everything at once, because cutting down a set that passes is quick. Only if that fails too, as it
will when one of the candidates does harm, does it try the rest one by one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from rankup.preflight.candidates import Repair
from rankup.preflight.trial import TrialOutcome

Repairs = tuple[Repair, ...]

_BUDGET = 600.0


class Search:
    def __init__(self, candidates: Sequence[Repair], attempt: Callable[[Repairs], TrialOutcome]) -> None:
        """`candidates` are in order of cost."""
        self._candidates, self._attempt = list(candidates), attempt
        self._outcomes: dict[frozenset[Repair], TrialOutcome] = {}
        self._deadline = time.monotonic() + _BUDGET

    def outcome(self, repairs: Repairs) -> TrialOutcome:
        """No set is tried twice."""
        key = frozenset(repairs)
        if key not in self._outcomes:
            self._outcomes[key] = self._attempt(repairs)
        return self._outcomes[key]

    def know(self, repairs: Repairs, outcome: TrialOutcome) -> None:
        self._outcomes[frozenset(repairs)] = outcome

    def find(self, failure: TrialOutcome, given: Repairs, suspects: Collection[str]) -> Repairs | None:
        """The smallest set that passes; empty if the failure does not repeat. `given` are tried first."""
        if given:
            failure = self.outcome(given)
        passing = given if failure.passed else self._find_any(failure, given, suspects)
        if passing is None:
            return () if self.outcome(()).passed else None
        return self._soften(self._cut(passing))

    def _find_any(self, failure: TrialOutcome, given: Repairs, suspects: Collection[str]) -> Repairs | None:
        kept, untried = given, list(self._candidates)
        while (repair := _best_guess(failure, untried, suspects)) and self._in_time():
            untried.remove(repair)
            outcome = self.outcome((*kept, repair))
            if outcome.passed:
                return (*kept, repair)
            if outcome.symptom != failure.symptom:
                kept, failure = (*kept, repair), outcome
        everything = (*given, *self._candidates)
        singles = [(*given, repair) for repair in self._candidates]
        for repairs in [everything, *singles] if self._candidates else []:
            if self._in_time() and self.outcome(repairs).passed:
                return repairs
        return None

    def _cut(self, repairs: Repairs) -> Repairs:
        """Drop what is not needed, the most costly first."""
        for repair in sorted(repairs, key=self._cost, reverse=True):
            rest = tuple(each for each in repairs if each is not repair)
            if self.outcome(rest).passed:
                repairs = rest
        return repairs

    def _soften(self, repairs: Repairs) -> Repairs:
        for place, repair in enumerate(repairs):
            variants = ((*repairs[:place], milder, *repairs[place + 1 :]) for milder in repair.milder)
            repairs = next((each for each in variants if self.outcome(each).passed), repairs)
        return repairs

    def _cost(self, repair: Repair) -> int:
        return self._candidates.index(repair) if repair in self._candidates else -1

    def _in_time(self) -> bool:
        return time.monotonic() < self._deadline


def _best_guess(failure: TrialOutcome, untried: Sequence[Repair], suspects: Collection[str]) -> Repair | None:
    proven = [failure.found.cause] if failure.found else []
    for causes in (proven, failure.leads, suspects):
        for repair in untried:
            if any(cause in causes for cause in repair.causes):
                return repair
    return None
