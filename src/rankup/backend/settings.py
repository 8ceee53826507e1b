"""The backend's environment variables."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from rankup.errors import UsageError


@dataclass(frozen=True)
class BackendSettings:
    debug: bool
    shared_memory: bool
    interfaces: tuple[str, ...]

    @classmethod
    def from_environment(cls) -> BackendSettings:
        names = os.environ.get("RANKUP_SOCKET_IFNAME", "").split(",")
        return cls(
            debug=_choice("RANKUP_DEBUG", "WARN", "INFO") == "INFO",
            shared_memory=_choice("RANKUP_TRANSPORT", "auto", "tcp") == "auto",
            interfaces=tuple(name.strip() for name in names if name.strip()),
        )


def allows_core() -> bool:
    return _choice("RANKUP_CORE", "auto", "off") == "auto"


def _choice(variable: str, *allowed: str) -> str:
    value = os.environ.get(variable) or allowed[0]
    for choice in allowed:
        if choice.lower() == value.lower():
            return choice
    raise UsageError(f"{variable} must be {' or '.join(allowed)}, not {value!r}")


def log(rank: int, group: str, text: str) -> None:
    # One write, so that the lines of several ranks do not interleave.
    sys.stderr.write(f"rankup INFO rank {rank} group {group}: {text}\n")
