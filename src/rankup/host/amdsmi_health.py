"""The child that asks amdsmi, which comes with ROCm, about the GPUs' condition."""

from __future__ import annotations

import importlib
import sys
from dataclasses import replace
from typing import Any

from rankup import records
from rankup.host import child, gpu_health
from rankup.host.gpu_health import GpuHealth

_UNRESERVABLE = 2
# The power cap is left out: every busy GPU meets it.
_HEAT = ("active_prochot_thrm", "active_socket_thrm", "active_vr_thrm", "active_hbm_thrm")


def describe(thorough: bool) -> list[GpuHealth]:
    amdsmi = importlib.import_module("amdsmi")
    amdsmi.amdsmi_init()
    handles = amdsmi.amdsmi_get_processor_handles()
    return [_gpu(amdsmi, index, handle, thorough) for index, handle in enumerate(handles)]


def _gpu(amdsmi: Any, index: int, handle: Any, thorough: bool) -> GpuHealth:
    def ask(query: str, default: Any) -> Any:
        """Older GPUs and releases each lack some queries, and some are for root."""
        try:
            return getattr(amdsmi, f"amdsmi_get_{query}")(handle)
        except (amdsmi.AmdSmiException, AttributeError):
            return default

    errors, pages, pcie = ask("gpu_total_ecc_count", {}), ask("gpu_bad_page_info", []), ask("pcie_info", {})
    now, most = pcie.get("pcie_metric", {}), pcie.get("pcie_static", {})
    counters = {
        gpu_health.MEMORY_ERRORS: _number(errors, "uncorrectable_count") + _number(errors, "deferred_count"),
        gpu_health.PCIE_REPLAYS: _number(now, "pcie_replay_count"),
    }
    known = {gpu_health.MEMORY_ERRORS: errors, gpu_health.PCIE_REPLAYS: now}
    gpu = GpuHealth(
        index,
        name=ask("gpu_asic_info", {}).get("market_name", ""),
        bus_id=ask("gpu_device_bdf", ""),
        retired=len(pages),
        most_retired=ask("gpu_bad_page_threshold", 0),
        retiring_failed=any(page["status"] == _UNRESERVABLE for page in pages),
        counters={name: value for name, value in counters.items() if known[name]},
    )
    if not thorough:
        return gpu
    violations, links = ask("violation_status", {}), ask("gpu_xgmi_link_status", {}).get("status", [])
    return replace(
        gpu,
        processes=len(ask("gpu_process_list", ())),
        throttled="heat" if any(violations.get(name) is True for name in _HEAT) else "",
        # Its speeds are in MT/s.
        pcie=(_number(now, "pcie_speed") / 1000, _number(now, "pcie_width")),
        most_pcie=(_number(most, "max_pcie_speed") / 1000, _number(most, "max_pcie_width")),
        links_up=links.count("U") if {"U", "D"}.intersection(links) else None,
    )


def _number(values: dict[str, Any], name: str) -> int:
    """What a GPU does not report is "N/A"."""
    value = values.get(name)
    return value if isinstance(value, int) else 0


if __name__ == "__main__":
    try:
        child.answer(records.encode(describe("thorough" in sys.argv)))
    except Exception as error:  # without its library, even the import raises what it likes
        child.answer(f"cannot be used ({type(error).__name__}: {error})")
