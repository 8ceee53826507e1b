"""What a reading of a machine's health shows by itself, with no peer to compare with.

Each phrase completes "On node1, ...". "Not supported" is no fault, and a counter counts only by its rise.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from rankup.host import gpu_health
from rankup.host.gpu_health import GpuHealth
from rankup.host.health import MachineHealth
from rankup.host.storage import Directory, Space
from rankup.phrases import byte_size, count, listing

# By nvmlDeviceGpuRecoveryAction_t. After the first kind, NVIDIA says to start no work on the GPU.
_RESETS = {1: "a reset", 2: "a reboot", 4: "draining and a reset", 6: "a reset of its bus", 7: "a reboot"}
_MILDER_ACTIONS = {3: "draining its P2P traffic", 5: "recovering its IMEX domain"}
# What a sound link may count in a minute. Any rise of another counter is a fault.
_TOLERATED = {
    gpu_health.PCIE_REPLAYS: 31,
    gpu_health.LINK_CRC_ERRORS: 6000,
    "link_error_recovery": 5,
    "symbol_error": 2,
}
# A large disk that is nearly full may have room for all that the job writes, and so may a small one.
_LEAST_FREE, _LEAST_INODES, _LEAST_SHARE = 1 << 30, 1000, 0.1


def needs_reset(gpu: GpuHealth) -> str:
    action = _RESETS.get(gpu.recovery_action)
    return f"the driver asks for {action} for {label(gpu)}" if action else ""


def label(gpu: GpuHealth) -> str:
    return f"GPU {gpu.index} ({gpu.bus_id})" if gpu.bus_id else f"GPU {gpu.index}"


def of_memory(gpu: GpuHealth) -> list[str]:
    """And the recovery actions that stop no job."""
    signs = {
        f"has had {count(gpu.uncorrected, 'uncorrected ECC error')} since its last reset": gpu.uncorrected,
        f"has retired {gpu.retired} parts of its memory, and the limit is {gpu.most_retired}": (
            gpu.retired >= gpu.most_retired > 0
        ),
        "has bad memory that it could not retire": gpu.retiring_failed,
        "has had more errors in its SRAM than NVIDIA allows": gpu.sram_worn,
        f"needs {_MILDER_ACTIONS.get(gpu.recovery_action)}": gpu.recovery_action in _MILDER_ACTIONS,
    }
    seen = [text for text, holds in signs.items() if holds]
    return [f"{label(gpu)} {listing(seen)}"] if seen else []


def of_gpu_counters(gpus: Iterable[GpuHealth], before: MachineHealth, after: MachineHealth) -> list[str]:
    later = {gpu.bus_id: gpu.counters for gpu in after.gpus}
    return [
        f"{label(gpu)} has counted {risen}"
        for gpu in gpus
        if (risen := _risen(gpu.counters, later.get(gpu.bus_id, {}), after.at - before.at))
    ]


def of_port_counters(ports: Iterable[str], before: MachineHealth, after: MachineHealth) -> list[str]:
    return [
        f"{port} has counted {risen}" if port in after.ports else f"{port} has gone down"
        for port in ports
        if port in before.ports and "ports" not in after.unread
        if (risen := _risen(before.ports[port], after.ports.get(port, {}), after.at - before.at))
        or port not in after.ports
    ]


def of_mounts(directories: Iterable[Directory], patience: float) -> list[str]:
    """Silence for less than `patience` seconds means nothing."""
    silent = [each.path for each in directories if each.is_silent and each.waited >= patience]
    lost = [
        f"{each.path} fails: {os.strerror(each.error)}" for each in directories if each.has_lost_its_server
    ]
    return [f"there is no answer from {listing(silent)} in {patience:g} s", *lost] if silent else lost


def of_space(directories: Iterable[Directory]) -> list[str]:
    return [
        f"{path} has only {left}" for path, space in written(directories).items() if (left := _lack(space))
    ]


def written(directories: Iterable[Directory]) -> dict[str, Space]:
    """One directory for each file system on which the job can write."""
    found: dict[int, tuple[str, Space]] = {}
    for each in directories:
        if each.written and each.space and each.space.writable and each.space.size:
            found.setdefault(each.space.device, (each.path, each.space))
    return dict(found.values())


def since(before: MachineHealth, after: MachineHealth, patience: float) -> list[str]:
    """What is wrong `after`, and was not `before`."""

    def of_state(health: MachineHealth) -> list[str]:
        of_gpus = [text for gpu in health.gpus for text in (needs_reset(gpu), *of_memory(gpu)) if text]
        return [*of_gpus, *of_mounts(health.directories, patience), *of_space(health.directories)]

    answering = {gpu.bus_id for gpu in after.gpus}
    gone = [gpu for gpu in before.gpus if gpu.bus_id not in answering and "gpus" not in after.unread]
    known = of_state(before)
    return [
        *(f"{label(gpu)} no longer answers" for gpu in gone),
        *(text for text in of_state(after) if text not in known),
        *of_gpu_counters(before.gpus, before, after),
        *of_port_counters(before.ports, before, after),
    ]


def _risen(before: Mapping[str, int], after: Mapping[str, int], seconds: float) -> str:
    rises = {name: value - before[name] for name, value in after.items() if name in before}
    minutes = max(seconds / 60, 1)
    return listing(
        f"{rise:,} more {name}" for name, rise in rises.items() if rise > _TOLERATED.get(name, 0) * minutes
    )


def _lack(space: Space) -> str:
    if space.free < min(_LEAST_FREE, space.size * _LEAST_SHARE):
        return f"{byte_size(space.free)} free of {byte_size(space.size)}"
    if space.free_inodes < min(_LEAST_INODES, space.inodes * _LEAST_SHARE):
        return f"{count(space.free_inodes, 'inode')} free of {space.inodes:,}"
    return ""
