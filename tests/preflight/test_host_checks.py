"""Each check of a host, on a survey with the fault and on one just short of it."""

from dataclasses import replace

import pytest

from rankup.host.gpus import Gpu, Gpus
from rankup.host.libnccl import Library
from rankup.host.limits import Limit, SharedMemory
from rankup.host.pci import Pci
from rankup.host.rdma import Gid, Port
from rankup.host.settings import CommSettings, Setting
from rankup.host.survey import Survey
from rankup.preflight import candidates, host_checks
from rankup.preflight.inventory import Inventory, SurveyedNode
from rankup.probe.messages import Runtime

MIB = 1 << 20
GPUS = tuple(Gpu(f"GPU-{n}", distances=tuple("" if n == m else "PIX" for m in range(4))) for n in range(4))
NVML = Gpus("535.104", 12020, GPUS)
ROCE = Port("mlx5_0", 1, True, "Ethernet", (Gid(0, False, False, link_local=True), Gid(3, True, True)))
IB = Port("mlx5_1", 1, True, "InfiniBand")
SURVEY = Survey(
    nvml=NVML,
    visible_gpus=tuple(gpu.uuid for gpu in GPUS),
    shm=SharedMemory(1024 * MIB, 1024 * MIB),
    rdma_ports=(ROCE,),
)
RUNTIME = Runtime(
    torch="2.5.1", cuda="12.4", nccl=Library("/lib/libnccl.so.2", "2.21.5", "12.4"), built_for_nccl="2.21.5"
)


def two_hosts(runtime=RUNTIME, env=(), **changes):
    config = CommSettings({name: Setting(value) for name, value in dict(env).items()})
    survey = replace(SURVEY, config=config, **changes)
    return Inventory(
        tuple(
            SurveyedNode(
                n, f"node{n}", range(4 * n, 4 * n + 4), replace(survey, network_id=str(n)), runtime=runtime
            )
            for n in range(2)
        )
    )


def with_nccl(version, cuda="12.4"):
    return replace(RUNTIME, nccl=Library("/lib/libnccl.so.2", version, cuda))


def note(name, job):
    return {**host_checks.EVERY_JOB, **host_checks.NCCL_JOB}[name](job.members[0], job)


@pytest.mark.parametrize(
    ("name", "fault", "cause", "words"),
    [
        ("ulimit -n", {"nofile": Limit(256, 4096)}, "fd-limit", "only 256 files"),
        ("/dev/shm", {"shm": SharedMemory(64 * MIB, MIB)}, "shm-exhausted", "1 MiB free of 64 MiB"),
        ("/dev/shm for NCCL", {"shm": SharedMemory(64 * MIB, 64 * MIB)}, "shm-exhausted", "needs 101.6 MiB"),
        ("GPU driver", {"nvml": None}, "invalid-device", "no NVIDIA driver"),
        (
            "GPU driver",
            {"nvml": Gpus(error="Driver/library version mismatch")},
            "driver-mismatch",
            "mismatch",
        ),
        ("GPU driver", {"nvml": Gpus(error="Unknown Error")}, "gpu-visibility", "Unknown Error"),
        ("GPU driver", {"nvml": Gpus("535", 12020, (Gpu(fault="GPU is lost"),))}, "gpu-fault", "GPU 0"),
        ("GPUs for the ranks", {"visible_gpus": ("GPU-0",)}, "invalid-device", "4 ranks need a GPU each"),
        ("libnccl", {"runtime": with_nccl("2.21.5", "13.0")}, "driver-mismatch", "needs CUDA 13.0"),
        ("libnccl", {"runtime": with_nccl("2.18.1")}, "library-mismatch", "built with 2.21.5"),
        (
            "libnccl",
            {"nvml": Gpus("570", 12080, (Gpu(name="NVIDIA B200"),)), "runtime": with_nccl("2.21.5")},
            "nccl-bug",
            "needs 2.25.1",
        ),
        ("/sys", {"bus": Pci(missing=("0000:1a:00.0",))}, "gpu-visibility", "0000:1a:00.0"),
        ("ACS and IOMMU", {"bus": Pci(translated=("0000:1a:00.0",))}, "p2p-hang", "IOMMU"),
        ("memlock limit", {"memlock": Limit(65536, 65536)}, "memlock-limit", "64 KiB"),
        ("RDMA ports", {"rdma_ports": (replace(IB, active=False),)}, "slow-transport", "mlx5_1:1"),
        ("RDMA ports", {"rdma_ports": (ROCE, IB)}, "ib-config", "mix InfiniBand and RoCE"),
        ("RDMA ports", {"env": {"NCCL_IB_HCA": "mlx5_0:2"}}, "ib-config", "matches no active port"),
        ("RDMA ports", {"runtime": with_nccl("2.20.5")}, "ib-config", "GID 0 of mlx5_0:1 is not RoCE v2"),
    ],
)
def test_a_fault_is_noted_and_its_absence_is_not(name, fault, cause, words):
    assert note(name, two_hosts()).outcome == "ok"
    found = note(name, two_hosts(**fault))
    assert (found.outcome, found.cause) == ("warning", cause)
    assert words in found.detail


@pytest.mark.parametrize(
    ("name", "unknown"),
    [
        ("ACS and IOMMU", {"bus": Pci(acs_readable=False)}),
        ("fabric manager", {"bus": Pci(nvswitches=6)}),
        ("libnccl", {"runtime": Runtime()}),
        ("libnccl", {"nvml": Gpus(error="Unknown Error")}),
        ("/dev/shm", {"shm": None}),
        ("settings", {"unread": {"config": "OSError"}}),
        ("RDMA ports", {"unread": {"rdma_ports": "OSError"}}),
    ],
)
def test_what_cannot_be_read_is_not_checked(name, unknown):
    assert note(name, two_hosts(**unknown)).outcome == "not checked"


def test_every_candidate_is_one_that_the_nodes_accept():
    ready = replace(NVML, devices=tuple(replace(gpu, nvlink_domain="rack") for gpu in GPUS))
    job = two_hosts(
        with_nccl("2.27.3"),
        {"NCCL_ALGO": "Tree", "NCCL_IB_GID_INDEX": "0"},
        nvml=ready,
        rdma_ports=(ROCE, IB),
    )
    changed = {}
    for repair in candidates.for_backend(job, "nccl", pinned=True):
        for form in (repair, *repair.milder):
            form.changes[0].validate([])
        changed |= repair.changes[0].env
    assert (changed["NCCL_IB_HCA"], changed["NCCL_IB_GID_INDEX"], changed["NCCL_ALGO"]) == (
        "=mlx5_1:1",
        "3",
        None,
    )
    assert {
        "NCCL_CUMEM_HOST_ENABLE",
        "NCCL_MNNVL_ENABLE",
        "NCCL_IB_DISABLE",
        "NCCL_NET_PLUGIN",
    } < changed.keys()
