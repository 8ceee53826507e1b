"""What the GPUs know of their own condition. A child asks the maker's bindings, and needs no root."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from rankup import records
from rankup.host import gpus

# The names of `GpuHealth.counters`.
PCIE_REPLAYS, LINK_CRC_ERRORS = "PCIe replays", "NVLink CRC errors"
LINK_REPLAYS, LINK_RECOVERIES = "NVLink replays", "NVLink recoveries"
MEMORY_ERRORS = "uncorrectable memory errors"


@dataclass(frozen=True)
class GpuHealth:
    """What the GPU or its driver does not support keeps its default. AMD's GPUs have no `uuid` here."""

    index: int
    uuid: str = ""
    name: str = ""
    bus_id: str = ""
    # nvmlDeviceGpuRecoveryAction_t
    recovery_action: int = 0
    # ECC errors since the driver was loaded.
    uncorrected: int = 0
    # The rows or pages that were taken out of use, and at how many the maker gives the GPU up.
    retired: int = 0
    most_retired: int = 0
    retiring_failed: bool = False
    sram_worn: bool = False
    # Errors that mean something only if they rise.
    counters: Mapping[str, int] = field(default_factory=dict)

    # The rest is read only for `check`. Other processes that compute on it:
    processes: int = 0
    # Why its clocks are held down, unless it is the power cap.
    throttled: str = ""
    # PCIe's GT/s and lanes: now, and at most. Both drop when it is idle.
    pcie: tuple[float, int] = (0, 0)
    most_pcie: tuple[float, int] = (0, 0)
    # Of NVLink or xGMI.
    links_up: int | None = None


def read(thorough: bool, root: Path = Path("/")) -> tuple[GpuHealth, ...]:
    """Empty, at once, where there is no driver. Raises OSError if the driver cannot be asked."""
    if gpus.has_nvidia_driver(root):
        library, module = "NVML", "rankup.host.nvml_health"
    elif gpus.has_rocm_driver(root):
        library, module = "amdsmi", "rankup.host.amdsmi_health"
    else:
        return ()
    from rankup.host import child

    reply = child.ask(module, *(["thorough"] if thorough else []), timeout=gpus.NVML_TIMEOUT)
    if not isinstance(reply.answer, list):
        raise OSError(f"{library} {reply.answer or reply.problem}")
    return records.decode(tuple[GpuHealth, ...], reply.answer)
