"""How fast each GPU runs now, and whether heat or a fault holds it down. A child asks NVML."""

from __future__ import annotations

import contextlib
import functools
import operator
import time
from typing import Any

from rankup.host import child

_TIMEOUT, _READINGS, _BETWEEN_READINGS = 10.0, 5, 0.2
# nvmlClocksThrottleReasons, the most telling first. The power cap is left out: every busy GPU meets it.
_REASONS = (
    (0x40, "hardware thermal slowdown"),
    (0x80, "hardware power brake"),
    (0x20, "software thermal slowdown"),
    (0x08, "hardware slowdown"),
)
# By UUID without its `GPU-`: the SM clock over its maximum, and the reason if it is held down.
Clocks = dict[str, tuple[float, str]]


def read() -> Clocks:
    """Empty if NVML is no help."""
    answer = child.ask(__name__, timeout=_TIMEOUT).answer or {}
    return {uuid: (speed, reason) for uuid, (speed, reason) in answer.items()}


def event_reasons(pynvml: Any, gpu: Any) -> int:
    # Old bindings have only the first name, and it is to go with CUDA 14.
    old = getattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", None)
    return int((old or pynvml.nvmlDeviceGetCurrentClocksEventReasons)(gpu))


def held_down_by(reasons: int) -> str:
    return next((text for bit, text in _REASONS if reasons & bit), "")


def _ask_nvml() -> Clocks:
    import pynvml

    pynvml.nvmlInit()
    readings: dict[str, list[tuple[float, int]]] = {}
    for _ in range(_READINGS):
        for index in range(pynvml.nvmlDeviceGetCount()):
            # Another job's GPU may be hidden, and an old one may not say.
            with contextlib.suppress(pynvml.NVMLError):
                uuid, speed, reasons = _reading(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))
                readings.setdefault(uuid, []).append((speed, reasons))
        time.sleep(_BETWEEN_READINGS)
    return {
        uuid: (
            round(sum(speed for speed, _ in seen) / len(seen), 3),
            held_down_by(functools.reduce(operator.or_, (reasons for _, reasons in seen))),
        )
        for uuid, seen in readings.items()
    }


def _reading(pynvml: Any, gpu: Any) -> tuple[str, float, int]:
    uuid = pynvml.nvmlDeviceGetUUID(gpu)
    most = pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_SM)
    return (
        (uuid.decode() if isinstance(uuid, bytes) else uuid).removeprefix("GPU-"),
        pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM) / max(most, 1),
        event_reasons(pynvml, gpu),
    )


if __name__ == "__main__":
    child.answer(_ask_nvml())
