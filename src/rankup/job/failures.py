"""A process that has failed."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass(frozen=True)
class Excerpt:
    """Part of one process's log. `host` and `rank` are needed only apart from a `ProcessFailure`."""

    source: str
    first_line: int
    text: str
    host: str = ""
    rank: int | None = None


@dataclass(frozen=True)
class ProcessFailure:
    """`rank` is None for the launcher."""

    how: Literal["raised", "exited", "vanished"]
    host: str
    rank: int | None = None
    # As a shell's, but negative for a signal.
    status: int = 1
    traceback: str = ""
    logs: tuple[Excerpt, ...] = ()
    # Whether the attempt is certain to end with it, or the launcher certain to restart the ranks itself.
    fatal: bool = False
    restartable: bool = False
    out_of_memory: bool = False
    # The step counters and loop variables of the user's frames, when it raised.
    counters: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        if not -128 < self.status < 256:
            raise ValueError("no process ends with such a status")

    @property
    def is_own(self) -> bool:
        """Whether it surely failed of itself. Launchers send SIGTERM to survivors, and then fail."""
        cleared_up = self.how == "exited" and (self.rank is None or self.status == -signal.SIGTERM)
        return not cleared_up and self.how != "vanished"


def exit_status(status: int) -> int:
    """As a shell reports it."""
    return 128 - status if status < 0 else status
