"""Once the job is in trouble: what this node's GPUs, ports and disks show now, and did not at the start."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from rankup.host.health import HealthReading, MachineHealth
from rankup.preflight import symptoms

# Seconds: the ranks' snapshots wait this long for a reading, and one reading serves for that long.
_PATIENCE, _FRESH = 1.0, 2.0


class SymptomReader:
    def __init__(self, at_start: Callable[[], MachineHealth | None]) -> None:
        """`at_start` gives the reading of the last preflight, if there was one."""
        self._at_start = at_start
        self._last: tuple[str, ...] = ()
        self._read_at = -math.inf

    async def read(self, in_trouble: bool) -> tuple[str, ...]:
        if not (in_trouble and (before := self._at_start())):
            return ()
        if time.monotonic() - self._read_at > _FRESH:
            # They are only evidence, and must not cost the snapshots.
            with contextlib.suppress(Exception):
                self._last = await asyncio.to_thread(_since, before)
            self._read_at = time.monotonic()
        return self._last


def _since(before: MachineHealth) -> tuple[str, ...]:
    with contextlib.closing(HealthReading(with_gpus=bool(before.gpus or before.ports))) as reading:
        return tuple(symptoms.since(before, reading.result(_PATIENCE, _PATIENCE), _PATIENCE))
