"""The catalogue: every cause that rankup can name, whether from a log, a probe or a live job.

Each cause is one module of `catalogue/`, which holds what it is, the log lines that show it (its rules)
and its advice. The modules are found by listing the directory, so a new cause is one file, its `CauseId`
and its fixture in tests/causes/fixtures/. `rankup causes` and docs/causes.md are generated from them.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pkgutil

from rankup.cause_id import CauseId
from rankup.causes import catalogue
from rankup.causes.advice import Facts
from rankup.causes.exceptions import asked_for
from rankup.causes.model import Cause, Cure
from rankup.causes.releases import known_faults
from rankup.causes.transports import for_transport
from rankup.errors import UsageError
from rankup.report import Remedy

__all__ = [
    "Cause",
    "Cure",
    "Facts",
    "advise",
    "every",
    "get",
    "of",
]

_NO_FACTS = Facts()
_PLACE_OF_A_GUESS = 3  # a fault that only the release suggests comes after the usual remedies


@functools.cache
def _by_id() -> dict[str, Cause]:
    modules = pkgutil.iter_modules(catalogue.__path__, f"{catalogue.__name__}.")
    return {cause.id: cause for cause in (importlib.import_module(each.name).CAUSE for each in modules)}


def every() -> tuple[Cause, ...]:
    """All causes, by id."""
    return tuple(cause for _, cause in sorted(_by_id().items()))


def get(cause: str) -> Cause:
    """The cause whose id a user has typed."""
    if cause in _by_id():
        return _by_id()[cause]
    import difflib

    close = [known for known in _by_id() if cause and cause.lower() in known]
    close = close or difflib.get_close_matches(cause, _by_id())
    hint = f"did you mean {' or '.join(close[:3])}?" if close else "'rankup causes' lists them"
    raise UsageError(f"there is no cause {cause!r}; {hint}")


def of(cause: str) -> Cause:
    """The cause of a finding, for its properties. Of an id from a later release, nothing is known."""
    return _by_id().get(cause, _by_id()[CauseId.INSUFFICIENT_EVIDENCE])


def advise(cause: str, facts: Facts = _NO_FACTS) -> tuple[Remedy, ...]:
    """What to do about a cause, most useful first, fitted to what is known."""
    remedies = for_transport(list(get(cause).advise(facts)), facts)
    remedies[:0] = asked_for(remedies, facts)
    remedies = [each for each in remedies if not _was_tried(each, facts)]
    if fault := max(known_faults(cause, facts), key=lambda each: each.telling, default=None):
        remedies.insert(
            0 if fault.telling or cause == CauseId.NCCL_BUG else _PLACE_OF_A_GUESS, fault.remedy(facts)
        )
    return tuple(_for_launcher(each, facts) for each in remedies)


def _was_tried(remedy: Remedy, facts: Facts) -> bool:
    if facts.under_rankup and "rankup run " in remedy.command:
        return True
    return bool(remedy.env) and facts.in_force(remedy.env)


def _for_launcher(remedy: Remedy, facts: Facts) -> Remedy:
    """mpirun does not pass its environment on to other hosts."""
    if facts.launcher != "mpirun" or facts.one_host or not remedy.env or remedy.command:
        return remedy
    return dataclasses.replace(remedy, command=f"mpirun {' '.join(f'-x {name}' for name in remedy.env)} ...")
