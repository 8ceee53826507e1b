"""Finds a set of repairs with which the trial passes, and keeps only those that are earned.

A trial that hangs is slow, so the order matters. The search follows the evidence first, and keeps a repair
that changes the failure, since one fault often hides another. When the evidence runs out it tries everything
at once, because cutting down a set that passes is quick. Only if that fails too, as it will when one of the
candidates does harm, does it try the rest one by one.

A pass does not show that a repair has worked: the fault may have gone by itself. A repair is earned when the
trial without it has failed twice, once after the trial with it has passed.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from rankup.cause_id import CauseId
from rankup.preflight.deadline import Deadline, OutOfTimeError
from rankup.preflight.repair import Repair, Repairs
from rankup.preflight.trial import Nodes, TrialOutcome

# A link that flaps is back within seconds. Its fault must last this long to be worth a costly repair.
LASTING = 20.0
# Of the time that is left. The rest is for cutting down what was found.
_FINDING_SHARE = 0.5


@dataclass(frozen=True)
class _Trial:
    outcome: TrialOutcome
    # Seconds after the first failure.
    began: float
    after_a_pass: bool


class Search:
    def __init__(self, attempt: Callable[[Repairs, Deadline], TrialOutcome], deadline: Deadline) -> None:
        """`deadline` began at the first failure."""
        self._attempt, self._deadline = attempt, deadline
        self._trials: defaultdict[frozenset[Repair], list[_Trial]] = defaultdict(list)
        self._has_passed = False

    def know(self, repairs: Repairs, outcome: TrialOutcome) -> None:
        self._record(repairs, outcome, self._deadline.elapsed)

    def know_to_fail(self, repairs: Repairs, outcome: TrialOutcome) -> None:
        """Where another test has shown why, the trial need not be repeated."""
        self._trials[frozenset(repairs)] = [_Trial(outcome, math.inf, after_a_pass=True)] * 2

    def know_more(self, repairs: Repairs, outcome: TrialOutcome) -> None:
        """About the latest trial with these repairs."""
        trials = self._trials[frozenset(repairs)]
        trials[-1] = replace(trials[-1], outcome=outcome)

    def failure(self, repairs: Repairs) -> TrialOutcome | None:
        trials = self._trials[frozenset(repairs)]
        return next((each.outcome for each in trials if not each.outcome.passed), None)

    def outcome(self, repairs: Repairs, deadline: Deadline | None = None) -> TrialOutcome:
        """Of the latest trial with these repairs. One is made if there has been none."""
        if not (trials := self._trials[frozenset(repairs)]):
            self._try(repairs, deadline)
        return trials[-1].outcome

    def find(self, candidates: Sequence[Repair], given: Repairs, suspects: Collection[str]) -> Repairs | None:
        """The cheapest set that passes, all of it earned. Empty if the failure has gone by itself.

        `candidates` are in order of cost, and `given` are tried first. Raises OutOfTimeError.
        """
        try:
            passing = self._find_any(candidates, given, suspects, self._deadline.share(_FINDING_SHARE))
        except OutOfTimeError:
            passing = None
        if not self.keeps_failing(()):
            return ()
        if passing is None:
            return None
        order = {repair: place for place, repair in enumerate(candidates)}
        passing = tuple(sorted(passing, key=lambda each: order.get(each, -1)))
        return self._soften(self._cut(passing, passing), candidates)

    def narrow(self, repairs: Repairs, choices: Sequence[Nodes]) -> Repairs:
        """Make each costly repair on the first of the `choices` of nodes that is enough."""
        with contextlib.suppress(OutOfTimeError):
            for repair in [each for each in repairs if not each.only_on]:
                forms = [repair.limited_to(nodes) for nodes in choices]
                repairs = self._with_first_that_passes(repairs, repair, forms)
        return repairs

    def outlast(self, repairs: Repairs) -> Repairs:
        """Drop the costly repairs of a link whose fault has gone after a while. Raises OutOfTimeError."""
        for repair in repairs:
            if repair.is_costly and CauseId.IB_LINK_ERROR in repair.causes:
                rest = _without(repairs, repair)
                if not self._lasts(rest):
                    repairs = rest
        return repairs

    def _lasts(self, repairs: Repairs) -> bool:
        """Whether the trial with these still fails once a link that flaps would be back."""
        trials = self._trials[frozenset(repairs)]
        if not self.keeps_failing(repairs):
            return False
        if trials[-1].began < LASTING:
            self._deadline.wait_until(LASTING)
            self._try(repairs)
        return not trials[-1].outcome.passed

    def keeps_failing(self, repairs: Repairs) -> bool:
        trials = self._trials[frozenset(repairs)]
        while not any(each.outcome.passed for each in trials):
            if len(trials) > 1 and (trials[-1].after_a_pass or not self._has_passed):
                return True
            self._try(repairs)
        return False

    def _try(self, repairs: Repairs, deadline: Deadline | None = None) -> None:
        began = self._deadline.elapsed
        self._record(repairs, self._attempt(repairs, deadline or self._deadline), began)

    def _record(self, repairs: Repairs, outcome: TrialOutcome, began: float) -> None:
        self._trials[frozenset(repairs)].append(_Trial(outcome, began, self._has_passed))
        self._has_passed |= outcome.passed

    def _find_any(
        self, candidates: Sequence[Repair], given: Repairs, suspects: Collection[str], deadline: Deadline
    ) -> Repairs | None:
        # What is given has evidence for it, and gets all the time that there is.
        kept, failure = given, self.outcome(given)
        if failure.passed:
            return given
        others = [each for each in candidates if _fits(each, given)]
        untried = list(others)
        while repair := _best_guess(failure, [each for each in untried if _fits(each, kept)], suspects):
            untried.remove(repair)
            outcome = self.outcome((*kept, repair), deadline)
            if outcome.passed:
                return (*kept, repair)
            if outcome.symptom != failure.symptom:
                kept, failure = (*kept, repair), outcome
        everything = given
        for repair in others:
            everything += (repair,) if _fits(repair, everything) else ()
        singles = [(*given, repair) for repair in others]
        return next((each for each in [everything, *singles] if self.outcome(each, deadline).passed), None)

    def _cut(self, repairs: Repairs, doubtful: Repairs) -> Repairs:
        """Drop those of the `doubtful` that are not needed, the most costly first."""
        for repair in reversed(doubtful):
            if not self.keeps_failing(rest := _without(repairs, repair)):
                repairs = rest
        return repairs

    def _soften(self, repairs: Repairs, candidates: Sequence[Repair]) -> Repairs:
        with contextlib.suppress(OutOfTimeError):
            for repair in [each for each in repairs if each.milder]:
                # A broad repair hides a second fault, which a milder form meets again.
                free = [each for each in candidates if not each.is_costly and each not in repairs]
                helpers = tuple(each for each in free if set(each.causes) & set(repair.causes))
                softer = self._with_first_that_passes((*helpers, *repairs), repair, repair.milder)
                if repair not in softer:
                    repairs = self._cut(softer, helpers)
        return repairs

    def _with_first_that_passes(self, repairs: Repairs, old: Repair, forms: Sequence[Repair]) -> Repairs:
        """`forms` are to take the place of `old`, cheapest first."""
        # A form that sets a variable of another repair comes last, and so overrides it.
        sets = {form: (*_without(repairs, old), form) for form in forms if form != old}
        best = next((form for form in sets if self.outcome(sets[form]).passed), None)
        # One failure may be chance, and must not cost the job a cheaper form.
        for form, candidate in sets.items():
            if best and form.cost == best.cost:
                break
            if not self.keeps_failing(candidate):
                return candidate
        return sets[best] if best else repairs


def _without(repairs: Repairs, repair: Repair) -> Repairs:
    return tuple(each for each in repairs if each != repair)


def _fits(repair: Repair, others: Repairs) -> bool:
    """Repairs that set the same variable are alternatives."""
    return all(repair != other and repair.variables.isdisjoint(other.variables) for other in others)


def _best_guess(failure: TrialOutcome, untried: Sequence[Repair], suspects: Collection[str]) -> Repair | None:
    proven = [failure.found.cause] if failure.found else []
    for causes in (proven, *([lead] for lead in failure.leads), suspects):
        for repair in untried:
            if any(cause in causes for cause in repair.causes):
                return repair
    return None
