"""The C core, if this install has it. Importing this module does not import torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankup.backend.settings import allows_core
from rankup.errors import UsageError

if TYPE_CHECKING:
    from rankup.backend import _core as core
else:
    try:
        from rankup.backend import _core as core
    except ImportError:
        core = None

__all__ = ["INSTRUCTION_SET", "KERNELS", "core", "describe", "is_enabled"]

INSTRUCTION_SET, KERNELS = next(iter(core.kernels().items())) if core else ("", {})


def is_enabled() -> bool:
    return allows_core() and bool(INSTRUCTION_SET)


def describe() -> str:
    """Which path a rank started here would take."""
    try:
        if is_enabled():
            return f"C core with {INSTRUCTION_SET} kernels"
    except UsageError as error:  # No reason to stop a job that may never use this backend.
        return str(error)
    return "Python (RANKUP_CORE=off)" if INSTRUCTION_SET else "Python (installed without the C core)"
