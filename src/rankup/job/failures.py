"""A process that has failed."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from typing import Literal

from rankup.inprocess.protocol import MAIN_WORLD
from rankup.phrases import clip

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# The log in which an agent notes how processes failed, so that `explain` knows what `run` knew.
EXITS_LOG = "rankup"
EXIT_PREFIX = "rankup EXIT "
STOP_LINE = f"{EXIT_PREFIX}rankup is stopping the job's processes.\n"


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
    # Whether the kernel has just killed for memory: in the job's cgroup, or somewhere on the host.
    out_of_memory: bool = False
    maybe_out_of_memory: bool = False
    # The step counters and loop variables of the user's frames, when it raised.
    counters: tuple[tuple[str, int], ...] = ()
    world: str = MAIN_WORLD

    def __post_init__(self) -> None:
        if not -128 < self.status < 256:
            raise ValueError("no process ends with such a status")

    @property
    def is_own(self) -> bool:
        """Whether it surely failed of itself. Launchers send SIGTERM to survivors, and then fail."""
        cleared_up = self.how == "exited" and (self.rank is None or self.status == -signal.SIGTERM)
        return not cleared_up and self.how != "vanished"

    @property
    def exception(self) -> str:
        """The first line that is not indented after the traceback's last frame."""
        after_frames = self.traceback.rpartition('\n  File "')[2].splitlines()
        lines = [line for line in after_frames[1:] if line[:1].strip()] or self.traceback.strip().splitlines()
        return clip(lines[0], 200) if lines else "an exception"

    @property
    def summary(self) -> str:
        """One sentence, which `ingest.parsers.exits` reads back."""
        who = "The launcher" if self.rank is None else f"Rank {self.rank}"
        if self.status == -signal.SIGKILL and self.out_of_memory:
            what = "was killed by the kernel, which ran out of memory."
        elif self.status == -signal.SIGKILL and self.maybe_out_of_memory:
            what = "was killed, perhaps by the kernel: the host had just run out of memory."
        elif -self.status in (signal.SIGKILL, *ENDING_SIGNALS):
            what = f"was killed by {_signal_name(-self.status)} from outside the job."
        elif self.how == "raised":
            what = f"raised {self.exception}"
        elif self.how == "vanished":
            what = "ended without a word: it was killed, or crashed."
        elif self.status < 0:
            what = f"died of {_signal_name(-self.status)}."
        else:
            what = f"exited with status {self.status}."
        return f"{who} on {self.host} {what}"

    @property
    def log_line(self) -> str:
        """For `EXITS_LOG`."""
        return f"{EXIT_PREFIX}{self.summary}\n"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_status(status: int) -> int:
    """As a shell reports it."""
    return 128 - status if status < 0 else status
