"""The child that talks to NVML. It makes no CUDA context, so it takes no memory from a running job."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml

from rankup import records
from rankup.host import child
from rankup.host.gpus import Gpu, Gpus

# nvmlGpuTopologyLevel_t. NCCL calls everything under one CPU PHB.
_PCI_DISTANCE = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "PHB", 50: "SYS"}
_P2P_OVER_NVLINK, _P2P_OK = 2, 0
_FABRIC_UNSUPPORTED, _FABRIC_COMPLETED = 0, 3


def describe() -> Gpus:
    try:
        pynvml.nvmlInit()
        driver = as_text(pynvml.nvmlSystemGetDriverVersion())
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Gpus(error=str(error))
    handles: list[Any] = []
    for index in range(count):
        try:
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            # A cgroup hides the GPUs of other jobs like this, and CUDA does not number them.
            if getattr(error, "value", None) != pynvml.NVML_ERROR_NO_PERMISSION:
                handles.append(error)
    cuda = optional(lambda: pynvml.nvmlSystemGetCudaDriverVersion(), 0)
    return Gpus(driver, cuda, tuple(_gpu(index, handles) for index in range(len(handles))))


def _gpu(index: int, handles: list[Any]) -> Gpu:
    if isinstance(handle := handles[index], Exception):
        return Gpu(uuid=f"lost-{index}", fault=str(handle))
    bus_id, mig = bus_id_of(handle), optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0] == 1, False)
    fabric = optional(lambda: _fabric(handle), None)
    return Gpu(
        uuid=as_text(optional(lambda: pynvml.nvmlDeviceGetUUID(handle), bus_id)),
        name=as_text(optional(lambda: pynvml.nvmlDeviceGetName(handle), "")),
        bus_id=bus_id,
        distances=tuple(_distance(handle, other) for other in handles),
        mig=mig,
        instances=_instances(handle) if mig else (),
        fabric_ready=fabric.state == _FABRIC_COMPLETED and not fabric.status if fabric else None,
        nvlink_domain=bytes(fabric.clusterUuid).strip(b"\0").hex() if fabric else "",
        display_processes=optional(lambda: len(pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)), 0),
    )


def bus_id_of(handle: Any) -> str:
    """NVML writes the PCI domain with eight digits, sysfs with four."""
    bus_id = as_text(optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId, "")).lower()
    return bus_id.removeprefix("0000") if bus_id.find(":") == 8 else bus_id


def _instances(handle: Any) -> tuple[str, ...]:
    def uuid(place: int) -> Any:
        find = pynvml.nvmlDeviceGetMigDeviceHandleByIndex
        return optional(lambda: pynvml.nvmlDeviceGetUUID(find(handle, place)), "")

    places = range(optional(lambda: pynvml.nvmlDeviceGetMaxMigDeviceCount(handle), 0))
    return tuple(map(as_text, filter(None, map(uuid, places))))


def _distance(one: Any, other: Any) -> str:
    if one is other or isinstance(other, Exception):
        return ""
    if optional(lambda: pynvml.nvmlDeviceGetP2PStatus(one, other, _P2P_OVER_NVLINK), None) == _P2P_OK:
        return "NVL"
    return _PCI_DISTANCE.get(optional(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other), -1), "")


def _fabric(handle: Any) -> Any:
    info = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return None if info.state == _FABRIC_UNSUPPORTED else info


def optional(query: Callable[[], Any], default: Any) -> Any:
    """Older GPUs, drivers and bindings each lack some queries, and say so with errors of many kinds."""
    try:
        return query()
    except Exception:
        return default


def as_text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


if __name__ == "__main__":
    child.answer(records.encode(describe()))
