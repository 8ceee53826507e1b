"""Reading what changes: cgroups, file systems, counters and the makers' bindings."""

import ctypes
import os
import threading
from types import SimpleNamespace

import pynvml
import pytest

from rankup.host import (
    amdsmi_health,
    background,
    cgroup,
    gpu_health,
    health,
    nvml,
    nvml_health,
    rdma,
    storage,
)
from rankup.host.cgroup import CgroupLimits


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/cpu.max": "150000 100000",
                "job/step/cpu.max": "max 100000",
                "job/memory.max": 4096,
                "job/step/memory.max": 8192,
                "job/pids.max": 100,
                "job/pids.current": 30,
                "job/step/pids.max": "max",
                "job/step/pids.current": 2,
            },
        ),
        (
            "4:cpu,cpuacct:/docker/1f\n3:memory:/job\n2:pids:/\n1:name=systemd:/\n0::/",
            {
                "cpu/cpu.cfs_quota_us": 75000,
                "cpu/cpu.cfs_period_us": 50000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
                "memory/job/memory.limit_in_bytes": 4096,
                "pids/pids.max": 71,
                "pids/pids.current": 1,
            },
        ),
    ],
)
def test_the_tightest_limit_of_a_cgroup_and_its_parents_counts(tmp_path, own, files):
    write(tmp_path, {"proc/self/cgroup": own})
    assert cgroup.read(tmp_path) == CgroupLimits(cpu_set=(cpus := cgroup.read().cpu_set))
    write(tmp_path / "sys/fs/cgroup", files)
    assert cgroup.read(tmp_path) == CgroupLimits(1.5, cpus, 4096, 70)


def test_a_directory_that_is_yet_to_be_made_counts_as_its_parent(tmp_path):
    (tmp_path / "file").touch()
    query = storage.StorageQuery([tmp_path / "not yet/made\n\udcff", tmp_path / "file/below"], ["/proc"])
    new, wrong, mount = query.result(60)
    query.close()
    stats = os.statvfs(tmp_path)
    assert (new.space.size, new.space.writable) == (stats.f_blocks * stats.f_frsize, True)
    assert (os.strerror(wrong.error), wrong.has_lost_its_server) == ("Not a directory", False)
    assert (mount.written, mount.is_silent) == (False, False)


def test_remote_mounts_are_found_and_automounts_left_alone(tmp_path):
    rows = ["a:/x /my\\040data nfs4 rw", "auto /net autofs rw", "s3 /b fuse.s3fs rw", "f /sys/f fusectl rw"]
    assert storage.remote_mounts(write(tmp_path, {"proc/self/mounts": "\n".join(rows)})) == ["/my data", "/b"]


def test_a_file_that_hangs_or_is_garbled_costs_only_its_own_reading(tmp_path, monkeypatch):
    port = "sys/class/infiniband/mlx5_0/ports/1"
    files = {"state": "4: ACTIVE", "counters/link_downed": 2, "counters/symbol_error": "N/A (no PMA)"}
    write(tmp_path / port, {**files, "rate": "2.5 Gb/sec (1X SDR)"})
    assert (rdma.error_counters(tmp_path), rdma.read(tmp_path)[0].rate) == (
        {"mlx5_0:1": {"link_downed": 2}},
        2.5,
    )
    write(tmp_path, {"proc/self/cgroup": "nonsense"})
    os.mkfifo(hung := tmp_path / port / "counters/link_error_recovery")
    monkeypatch.setattr(background, "PATIENCE", 0.5)
    reading = health.HealthReading(with_gpus=True, root=tmp_path)
    found = reading.result(60)
    reading.close()
    threading.Thread(target=hung.write_text, args=("0",), daemon=True).start()
    assert found.unread.keys() == {"ports", "limits"}
    assert all(each.space for each in found.directories)


class Library:
    """In the place of libnvidia-ml, under the real bindings. What it lacks is not supported."""

    def __init__(self, monkeypatch, fields=(), **calls):
        self._fields = dict(fields)
        calls = {f"nvmlDeviceGet{name}": call for name, call in calls.items()}
        calls |= {"nvmlDeviceGetCount_v2": 1, "nvmlDeviceGetFieldValues": self._field_values}
        self._calls = calls | dict.fromkeys(
            ["nvmlInitWithFlags", "nvmlDeviceGetHandleByIndex_v2"], lambda *_: 0
        )
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", self._function)

    def _function(self, name):
        def give(*arguments):
            values = call if isinstance(call, tuple) else (call,)
            for argument, value in zip(arguments[-len(values) :], values, strict=True):
                argument._obj.value = value
            return 0

        call = self._calls.get(name, lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED)
        return call if callable(call) else give

    def _field_values(self, _, count, values):
        for each in values._obj:
            value = self._fields.get((each.fieldId, each.scopeId))
            each.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if value is None else 0
            # What lies beyond a 32-bit value is not defined.
            each.valueType, each.value.ullVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, 0xAB << 32 | (value or 0)
        return 0


def test_what_nvml_does_not_support_is_no_fault(monkeypatch):
    Library(monkeypatch)
    assert nvml_health.describe(thorough=True) == [gpu_health.GpuHealth(0)]


def test_nvml_is_read_through_its_bindings(monkeypatch):
    def sram(_, status):
        status._obj.bThresholdExceeded = 1
        return 0

    states = (
        pynvml.NVML_NVLINK_STATE_ACTIVE,
        pynvml.NVML_NVLINK_STATE_SLEEP,
        pynvml.NVML_NVLINK_STATE_INACTIVE,
    )
    fields = {(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link): state for link, state in enumerate(states)}
    fields |= {(pynvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, link): 2 for link in range(3)}
    fields[pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, 0] = pynvml.NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET
    fields[pynvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER, 0] = 5
    fields[pynvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, 2**32 - 1] = 1
    Library(
        monkeypatch,
        fields,
        TotalEccErrors=3,
        RemappedRows=(9, 4, 1, 1),
        SramEccErrorStatus=sram,
        CurrentClocksThrottleReasons=pynvml.nvmlClocksEventReasonHwThermalSlowdown | 0x04,
        CurrPcieLinkGeneration=3,
        CurrPcieLinkWidth=8,
        MaxPcieLinkGeneration=5,
        MaxPcieLinkWidth=16,
    )
    assert nvml_health.describe(thorough=True) == [
        gpu_health.GpuHealth(
            0,
            recovery_action=4,
            uncorrected=3,
            retired=4,
            most_retired=512,
            retiring_failed=True,
            sram_worn=True,
            counters={"PCIe replays": 5, "NVLink recoveries": 1, "NVLink replays": 6},
            throttled="hardware thermal slowdown",
            pcie=(8, 8),
            most_pcie=(32, 16),
            links_up=2,
        )
    ]


def test_migs_instances_are_counted(monkeypatch):
    def instance(_, index, handle):
        return pynvml.NVML_ERROR_NOT_FOUND if index.value % 3 else 0

    def uuid(_, text, size):
        ctypes.memmove(text, b"MIG-a", 5)
        return 0

    Library(monkeypatch, MigMode=(1, 1), MaxMigDeviceCount=7, MigDeviceHandleByIndex=instance, UUID=uuid)
    assert nvml._gpu(0, [object()]).instances == ("MIG-a",) * 3


def test_amdsmi_is_read_in_the_forms_of_its_release_7():
    def unsupported(_):
        raise KeyError

    amdsmi = SimpleNamespace(
        AmdSmiException=KeyError,
        amdsmi_get_gpu_device_bdf=lambda _: "0000:c1:00.0",
        amdsmi_get_gpu_total_ecc_count=lambda _: {"uncorrectable_count": 1, "deferred_count": 2},
        amdsmi_get_gpu_bad_page_info=lambda _: [{"status": 0}, {"status": 2}],
        amdsmi_get_gpu_bad_page_threshold=unsupported,
        amdsmi_get_pcie_info=lambda _: {
            "pcie_static": {"max_pcie_width": 16, "max_pcie_speed": 32000},
            "pcie_metric": {"pcie_width": 8, "pcie_speed": 32000, "pcie_replay_count": "N/A"},
        },
        amdsmi_get_gpu_xgmi_link_status=lambda _: {"status": ["X", "U", "U", "D"]},
        amdsmi_get_violation_status=lambda _: {"active_ppt_pwr": True, "active_hbm_thrm": "N/A"},
    )
    gpu = amdsmi_health._gpu(amdsmi, 0, None, thorough=True)
    assert (gpu.retired, gpu.most_retired, gpu.retiring_failed, gpu.throttled) == (2, 0, True, "")
    assert (gpu.pcie, gpu.most_pcie, gpu.links_up) == ((32, 8), (32, 16), 2)
    assert gpu.counters["uncorrectable memory errors"] == 3


def test_rocm_without_amdsmi_is_not_read(tmp_path):
    with pytest.raises(OSError, match="amdsmi cannot be used"):
        gpu_health.read(False, write(tmp_path, {"dev/kfd": ""}))
