"""rankup gets a distributed training job running, or says exactly why it cannot.

The names in `__all__` are the public API; the subpackages are not. They load on first use, because
`import torch` imports this package to register the backend.
"""

import importlib

# Not typing's, which would take longer to import than the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankup.errors import UsageError
    from rankup.loops import step_done
    from rankup.postmortem import explain
    from rankup.preflight import check
    from rankup.report import Evidence, Finding, Remedy, Report
    from rankup.version import __version__ as __version__

__all__ = ["Evidence", "Finding", "Remedy", "Report", "UsageError", "check", "explain", "step_done"]

_HOMES = {
    "step_done": "loops",
    "explain": "postmortem",
    "check": "preflight",
    "UsageError": "errors",
    "__version__": "version",
}


def __getattr__(name: str) -> object:
    if name not in __dir__():
        raise AttributeError(f"module 'rankup' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rankup.{_HOMES.get(name, 'report')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
