"""The one deadline that bounds all trials after a failure."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace


class OutOfTimeError(Exception):
    """A trial was cut short or never begun, and so shows nothing."""


@dataclass(frozen=True)
class Deadline:
    began: float
    seconds: float

    @classmethod
    def after(cls, seconds: float) -> Deadline:
        return cls(time.monotonic(), seconds)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTimeError

    def wait_until(self, elapsed: float) -> None:
        time.sleep(max(min(elapsed, self.seconds) - self.elapsed, 0))

    def share(self, fraction: float) -> Deadline:
        """An earlier deadline, which leaves time for the steps that follow."""
        return replace(self, seconds=self.elapsed + self.left * fraction)


NEVER = Deadline(0.0, math.inf)
