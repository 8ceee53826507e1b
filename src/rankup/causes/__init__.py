"""The catalogue: every cause that rankup can name, whether from a log, a probe or a live job.

Each cause is one module of `catalogue/`, which holds what it is, the log lines that show it (its rules,
each with an example and a near miss) and its advice. The modules are found by listing the folder, so adding
a cause means adding one file. `rankup causes` and docs/causes.md are generated from them.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil

from rankup.causes import catalogue
from rankup.causes.advice import Facts
from rankup.causes.model import Cause
from rankup.errors import UsageError
from rankup.report import Remedy

__all__ = ["Cause", "Facts", "advise", "every", "get"]

_NO_FACTS = Facts()


@functools.cache
def _by_id() -> dict[str, Cause]:
    modules = pkgutil.iter_modules(catalogue.__path__, f"{catalogue.__name__}.")
    return {cause.id: cause for cause in (importlib.import_module(each.name).CAUSE for each in modules)}


def every() -> tuple[Cause, ...]:
    """All causes, by id."""
    return tuple(cause for _, cause in sorted(_by_id().items()))


def get(cause: str) -> Cause:
    """The cause with this id."""
    if cause in _by_id():
        return _by_id()[cause]
    import difflib

    close = [known for known in _by_id() if cause and cause.lower() in known]
    close = close or difflib.get_close_matches(cause, _by_id())
    hint = f"did you mean {' or '.join(close[:3])}?" if close else "'rankup causes' lists them"
    raise UsageError(f"there is no cause {cause!r}; {hint}")


def advise(cause: str, facts: Facts = _NO_FACTS) -> tuple[Remedy, ...]:
    """What to do about a cause, most useful first, fitted to what is known."""
    return tuple(get(cause).advise(facts))
