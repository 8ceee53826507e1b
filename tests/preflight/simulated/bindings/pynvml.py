"""Stands in for NVML's bindings, and answers from the nvml.json of the machine in $SIMULATED_MACHINE."""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NO_PERMISSION = 4
_machine = json.loads(Path(os.environ["SIMULATED_MACHINE"], "nvml.json").read_text())
_ANCESTOR = {"NVL": 30, "PIX": 10, "PXB": 20, "PHB": 30, "SYS": 50}


class NVMLError(Exception):
    def __init__(self, text, value=999):
        super().__init__(text)
        self.value = value


def nvmlInit():
    if _machine["error"] == "hang":
        signal.pause()
    if _machine["error"] == "crash":
        os._exit(139)
    if _machine["error"]:
        raise NVMLError(_machine["error"])


def nvmlSystemGetDriverVersion():
    return _machine["driver"].encode()  # older bindings return bytes


def nvmlSystemGetCudaDriverVersion():
    return _machine["cuda"]


def nvmlDeviceGetCount():
    return len(_machine["gpus"])


def nvmlDeviceGetHandleByIndex(index):
    gpu = _machine["gpus"][index]
    if "error" in gpu:
        raise NVMLError(*gpu["error"])
    return gpu


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetName(gpu):
    return "NVIDIA A40"


def nvmlDeviceGetPciInfo(gpu):
    return SimpleNamespace(busId="0000" + gpu["bus_id"].upper())


def nvmlDeviceGetMigMode(gpu):
    raise NVMLError("Not Supported")


def nvmlDeviceGetGraphicsRunningProcesses(gpu):
    return []


def nvmlDeviceGetP2PStatus(one, other, capability):
    return 0 if _distance(one, other) == "NVL" else 5


def nvmlDeviceGetTopologyCommonAncestor(one, other):
    return _ANCESTOR[_distance(one, other)]


def c_nvmlGpuFabricInfo_t():
    import ctypes

    class Info(ctypes.Structure):
        _fields_ = (("status", ctypes.c_uint), ("state", ctypes.c_uint), ("clusterUuid", ctypes.c_uint8 * 16))

    return Info(0, _machine["fabric_state"])


def nvmlDeviceGetGpuFabricInfo(gpu, info):
    pass


def _distance(one, other):
    return _machine["near"] if one["island"] == other["island"] else _machine["far"]
