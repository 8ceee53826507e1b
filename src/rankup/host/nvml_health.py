"""The child that asks NVML about the GPUs' condition. It makes no CUDA context.

The numbers are those of nvml.h, since older bindings lack their names.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pynvml

from rankup import records
from rankup.host import child, gpu_clocks, gpu_health
from rankup.host.gpu_health import GpuHealth
from rankup.host.nvml import as_text, bus_id_of, optional

_UNCORRECTED, _VOLATILE = 1, 0
# At these, DCGM fails a GPU: uncorrectable rows from Ampere on, and pages before.
_MOST_ROWS, _MOST_PAGES = 512, 63
_RECOVERY_ACTION, _LINK_STATE = 230, 165
_LINK_INACTIVE = 0
_LINKS, _ALL_LINKS = range(36), 0xFFFFFFFF
# Pairs of a field and its scope. Each generation of NVLink has its own, and lacks the others.
_COUNTERS = {
    gpu_health.PCIE_REPLAYS: [(94, 0)],
    gpu_health.LINK_CRC_ERRORS: [(38, 0), (45, 0)],
    gpu_health.LINK_REPLAYS: [(52, 0)],
    gpu_health.LINK_RECOVERIES: [(59, 0), (215, _ALL_LINKS)],
}
_COUNTERS_OF_A_LINK = {
    gpu_health.LINK_REPLAYS: 161,
    gpu_health.LINK_RECOVERIES: 162,
    gpu_health.LINK_CRC_ERRORS: 163,
}
# By nvmlValueType_t.
_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_GIGATRANSFERS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}


def describe(thorough: bool) -> list[GpuHealth]:
    """Numbered as `nvml.describe` numbers them. It tells of those that cannot be opened."""
    pynvml.nvmlInit()
    found, hidden = [], 0
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            hidden += getattr(error, "value", None) == pynvml.NVML_ERROR_NO_PERMISSION
        else:
            gpu = _gpu(index - hidden, handle)
            found.append(_with_links_and_clocks(gpu, handle) if thorough else gpu)
    return found


def _gpu(index: int, handle: Any) -> GpuHealth:
    retired, most_retired, remapping_failed = _retired(handle)
    unrepairable = optional(lambda: pynvml.nvmlDeviceGetUnrepairableMemoryFlag_v1(handle), 0)
    counts = {name: _fields(handle, fields) for name, fields in _COUNTERS.items()}
    return GpuHealth(
        index,
        as_text(optional(lambda: pynvml.nvmlDeviceGetUUID(handle), "")),
        as_text(optional(lambda: pynvml.nvmlDeviceGetName(handle), "")),
        bus_id_of(handle),
        recovery_action=sum(_fields(handle, [(_RECOVERY_ACTION, 0)])),
        uncorrected=optional(lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, _UNCORRECTED, _VOLATILE), 0),
        retired=retired,
        most_retired=most_retired,
        retiring_failed=bool(remapping_failed or unrepairable),
        sram_worn=optional(lambda: _sram_worn(handle), False),
        counters={name: sum(values) for name, values in counts.items() if values},
    )


def _with_links_and_clocks(gpu: GpuHealth, handle: Any) -> GpuHealth:
    def ask(query: str) -> Any:
        return optional(lambda: getattr(pynvml, f"nvmlDeviceGet{query}")(handle), 0)

    counters = dict(gpu.counters)
    for name, field in _COUNTERS_OF_A_LINK.items():
        if name not in counters and (values := _fields(handle, [(field, link) for link in _LINKS])):
            counters[name] = sum(values)
    return replace(
        gpu,
        counters=counters,
        processes=len(ask("ComputeRunningProcesses") or ()),
        throttled=gpu_clocks.held_down_by(optional(lambda: gpu_clocks.event_reasons(pynvml, handle), 0)),
        pcie=(_GIGATRANSFERS.get(ask("CurrPcieLinkGeneration"), 0), ask("CurrPcieLinkWidth")),
        most_pcie=(_GIGATRANSFERS.get(ask("MaxPcieLinkGeneration"), 0), ask("MaxPcieLinkWidth")),
        links_up=_links_up(handle),
    )


def _retired(handle: Any) -> tuple[int, int, bool]:
    """A remapping that is only pending harms no work."""
    if rows := optional(lambda: pynvml.nvmlDeviceGetRemappedRows(handle), None):
        _, uncorrectable, _, failed = rows
        return uncorrectable, _MOST_ROWS, bool(failed)
    pages = optional(lambda: sum(len(pynvml.nvmlDeviceGetRetiredPages(handle, why)) for why in (0, 1)), None)
    return (0, 0, False) if pages is None else (pages, _MOST_PAGES, False)


def _sram_worn(handle: Any) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _links_up(handle: Any) -> int | None:
    """Only the field tells a link that sleeps from one that is down. Under MIG all are down."""

    def state(link: int) -> Any:
        return optional(lambda: pynvml.nvmlDeviceGetNvLinkState(handle, link), None)

    if optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0], 0):
        return None
    states = _fields(handle, [(_LINK_STATE, link) for link in _LINKS])
    states = states or [each for each in map(state, _LINKS) if each is not None]
    return sum(each != _LINK_INACTIVE for each in states) if states else None


def _fields(handle: Any, wanted: Sequence[tuple[int, int]]) -> list[int]:
    """The values of those that the GPU has."""
    return [
        int(getattr(each.value, _MEMBERS[each.valueType]))
        for each in optional(lambda: pynvml.nvmlDeviceGetFieldValues(handle, wanted), ())
        if not each.nvmlReturn
    ]


if __name__ == "__main__":
    try:
        child.answer(records.encode(describe("thorough" in sys.argv)))
    except pynvml.NVMLError as error:
        child.answer(f"fails: {error}")
