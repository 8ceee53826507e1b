"""What a hand-written training loop can tell rankup."""

from __future__ import annotations

import sys
from collections.abc import Callable


def step_done(save: Callable[..., object], *args: object) -> None:
    """Call it on every rank at the end of a step, where `save(*args)` would write a checkpoint.

    Under `rankup run --jit-checkpoint`, all ranks then make that call when the scheduler's signal comes, and
    exit with 75. After a fault, rank 0 makes it alone. Anywhere else this does nothing.
    """
    # `rankup run` loads `inprocess` under this name.
    if loops := sys.modules.get("_rankup_inprocess.loops"):
        loops.loop.step_done(save, args)
