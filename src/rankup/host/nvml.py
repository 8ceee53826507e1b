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
        driver = _text(pynvml.nvmlSystemGetDriverVersion())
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
    cuda = _optional(lambda: pynvml.nvmlSystemGetCudaDriverVersion(), 0)
    return Gpus(driver, cuda, tuple(_gpu(handle, handles) for handle in handles))


def _gpu(handle: Any, handles: list[Any]) -> Gpu:
    if isinstance(handle, Exception):
        return Gpu(uuid=f"lost-{handles.index(handle)}", fault=str(handle))
    bus_id = _text(_optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId, ""))
    fabric = _optional(lambda: _fabric(handle), None)
    return Gpu(
        uuid=_text(_optional(lambda: pynvml.nvmlDeviceGetUUID(handle), bus_id)),
        name=_text(_optional(lambda: pynvml.nvmlDeviceGetName(handle), "")),
        # NVML writes the PCI domain with eight digits, sysfs with four.
        bus_id=bus_id.lower().removeprefix("0000") if bus_id.find(":") == 8 else bus_id.lower(),
        distances=tuple(_distance(handle, other) for other in handles),
        mig=_optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0] == 1, False),
        fabric_ready=fabric.state == _FABRIC_COMPLETED and not fabric.status if fabric else None,
        nvlink_domain=bytes(fabric.clusterUuid).strip(b"\0").hex() if fabric else "",
        display_processes=_optional(lambda: len(pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)), 0),
    )


def _distance(one: Any, other: Any) -> str:
    if one is other or isinstance(other, Exception):
        return ""
    if _optional(lambda: pynvml.nvmlDeviceGetP2PStatus(one, other, _P2P_OVER_NVLINK), None) == _P2P_OK:
        return "NVL"
    return _PCI_DISTANCE.get(
        _optional(lambda: pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other), -1), ""
    )


def _fabric(handle: Any) -> Any:
    info = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return None if info.state == _FABRIC_UNSUPPORTED else info


def _optional(query: Callable[[], Any], default: Any) -> Any:
    """Older GPUs, drivers and bindings each lack some queries."""
    try:
        return query()
    except (pynvml.NVMLError, AttributeError, TypeError):
        return default


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


if __name__ == "__main__":
    child.answer(records.encode(describe()))
