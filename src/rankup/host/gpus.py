"""The NVIDIA GPUs of this machine, as NVML describes them, and the GPUs that the job will see."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rankup import records

# How far apart two GPUs are, nearest first, in the words of NCCL_P2P_LEVEL.
DISTANCES = ("NVL", "PIX", "PXB", "PHB", "SYS")

_DRIVER_FILES = ("dev/nvidiactl", "proc/driver/nvidia", "dev/dxg")
_ROCM_DRIVER = "dev/kfd"
# Without persistence mode, NVML wakes each GPU in turn, which takes seconds on a full machine.
NVML_TIMEOUT = 30.0


@dataclass(frozen=True)
class Gpu:
    """`distances` has one of DISTANCES for every GPU of the machine; empty for itself or if unknown.

    `nvlink_domain` is the same for GPUs that multi-node NVLink joins, and empty without it.
    """

    uuid: str = ""
    name: str = ""
    bus_id: str = ""
    distances: tuple[str, ...] = ()
    mig: bool = False
    fabric_ready: bool | None = None
    nvlink_domain: str = ""
    display_processes: int = 0
    fault: str = ""
    # The UUIDs of the parts into which MIG has split it.
    instances: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gpus:
    """`cuda` is the newest CUDA that the driver runs: 12040 for 12.4. `error` says why NVML was no help."""

    driver: str = ""
    cuda: int = 0
    devices: tuple[Gpu, ...] = ()
    error: str = ""


def has_nvidia_driver(root: Path) -> bool:
    return any((root / name).exists() for name in _DRIVER_FILES)


def has_rocm_driver(root: Path) -> bool:
    return (root / _ROCM_DRIVER).exists()


def read(root: Path = Path("/"), timeout: float = NVML_TIMEOUT) -> Gpus | None:
    """Ask NVML. None, at once, where there is no driver."""
    if not has_nvidia_driver(root):
        return None
    from rankup.host import child

    reply = child.ask("rankup.host.nvml", timeout=timeout)
    if reply.answer is None:
        return Gpus(error=f"NVML {reply.problem}")
    return records.decode(Gpus, reply.answer)


def visible(devices: Sequence[Gpu], selection: str | None) -> tuple[str, ...]:
    """The UUIDs that CUDA_VISIBLE_DEVICES=`selection` leaves. Like CUDA, stop at the first bad entry."""
    if selection is None:
        return tuple(gpu.uuid for gpu in devices)
    chosen: list[str] = []
    for entry in map(str.strip, selection.split(",")):
        if entry.startswith("MIG-"):
            matches = [entry]
        elif entry.startswith("GPU-"):
            matches = [gpu.uuid for gpu in devices if gpu.uuid.startswith(entry)]
        else:
            matches = [gpu.uuid for gpu in devices[int(entry) :][:1]] if entry.isdecimal() else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return ()
        chosen += matches
    return tuple(chosen)


def seen_by_job(nvml: Gpus | None, root: Path = Path("/")) -> tuple[str, ...]:
    """The GPUs that a job started from this process will see. torch is asked where NVML cannot say."""
    if nvml and nvml.devices:
        return visible(nvml.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    if (nvml and nvml.error) or has_rocm_driver(root):
        from rankup.host import torch_devices

        return torch_devices.gpus()
    return ()


def visible_count() -> int:
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else len(seen_by_job(read()))
