"""What the hardware, the disks and the cgroup say: each fault, and what is just short of it."""

import errno
from dataclasses import replace

import pytest

from rankup.host.cgroup import CgroupLimits
from rankup.host.gpu_health import GpuHealth
from rankup.host.gpus import Gpu
from rankup.host.hardware import Hardware
from rankup.host.health import MachineHealth
from rankup.host.storage import Directory, Space
from rankup.preflight import cross_checks, exclusion, health_checks, host_checks, symptoms
from rankup.preflight.backend_result import BackendResult
from rankup.preflight.decision import DecisionBuilder
from rankup.preflight.network import Network
from rankup.preflight.static_checks import StaticChecks
from rankup.report import Finding
from tests.preflight.model import OPTIONS, Failure, Job, always, inventory, with_survey

GIB = 1 << 30
ROOMY = Space(1, 1000 * GIB, 2 * GIB, 10**6, 10**5, True)
COUNTS = {"PCIe replays": 900, "NVLink replays": 7}
PORT_COUNTS = {"link_downed": 3, "symbol_error": 500}


def reading(at=0.0, port=(), directory=None, limits=None, **gpu):
    sound = {"pcie": (16, 16), "most_pcie": (16, 16), "links_up": 12, "counters": COUNTS, "most_retired": 512}
    return MachineHealth(
        at,
        tuple(
            GpuHealth(n, f"GPU-{n}", bus_id=f"0000:1{n}:00.0", **{**sound, **(gpu if n == 1 else {})})
            for n in range(4)
        ),
        {"mlx5_0:1": {**PORT_COUNTS, **dict(port)}},
        (directory or Directory("/work", space=ROOMY),),
        limits or CgroupLimits(),
    )


def job_with(first=(), middle=None, last=None, **options):
    """Three hosts. The changes are to node1's readings and its GPU 1. Each lasts unless it is replaced."""
    middle = first if middle is None else middle
    changes = [dict(first), dict(middle), dict(middle if last is None else last)]
    job, members = inventory(3, cards=1, **options), []
    for member in job.members:
        before, *later = (reading(n, **(each if member.index == 1 else {})) for n, each in enumerate(changes))
        ports = tuple(replace(port, rate=400) for port in member.survey.rdma_ports)
        survey = replace(member.survey, rdma_ports=ports, models=Hardware(cpus=64))
        members.append(replace(member, survey=survey, health=before, under_load=tuple(later)))
    return replace(job, members=tuple(members))


def warnings(job):
    static = StaticChecks()
    static.check_hosts(job, health_checks.EVERY_JOB | health_checks.of_gpu_job(job, thorough=True))
    assert [each for each in static.checks if "Error" in each.detail] == []
    return [each.finding for each in static.suspicions]


def disk(**changes):
    return {"directory": Directory("/work", space=replace(ROOMY, **changes))}


@pytest.mark.parametrize(
    ("readings", "cause", "words"),
    [
        ([{"uncorrected": 2}], "gpu-degraded", "GPU 1 (0000:11:00.0) has had 2 uncorrected ECC errors"),
        ([{"retired": 512}], "gpu-degraded", "the limit is 512"),
        ([{"retiring_failed": True}], "gpu-degraded", "could not retire"),
        ([{"sram_worn": True}], "gpu-degraded", "SRAM"),
        ([{"recovery_action": 3}], "gpu-degraded", "P2P"),
        ([{"recovery_action": 1}], "gpu-fault", "asks for a reset"),
        ([{}, {"throttled": "heat"}], "gpu-degraded", "held down under load by heat"),
        ([{"pcie": (16, 8)}], "gpu-degraded", "x8 at 16 GT/s under load, and its peers x16"),
        ([{"links_up": 11}], "gpu-degraded", "11 NVLinks up, and its peers 12"),
        ([{}, {"counters": {**COUNTS, "NVLink replays": 8}}], "gpu-degraded", "1 more NVLink replays"),
        ([{}, {"port": {"link_downed": 4}}], "slow-link", "mlx5_0:1 has counted 1 more link_downed"),
        ([disk(free=GIB // 2)], "disk-full", "/work has only 512 MiB free"),
        ([disk(free_inodes=3)], "disk-full", "3 inodes free"),
        ([{"directory": Directory("/data", False, waited=10)}], "storage-stalled", "/data in 10 s"),
        ([{"directory": Directory("/data", error=errno.ESTALE)}], "storage-stalled", "Stale file handle"),
        ([{"limits": CgroupLimits(cpu_quota=2.5)}], "cpu-limited", "2.5 of the CPUs for 4 ranks"),
        ([{"limits": CgroupLimits(cpu_set=1)}], "cpu-limited", "affinity"),
        ([{"limits": CgroupLimits(processes=40)}], "cpu-limited", "only 40 more processes"),
        ([{"limits": CgroupLimits(memory=GIB)}], "host-oom", "only 1 GiB"),
    ],
)
def test_a_fault_names_its_host_alone(readings, cause, words):
    (found,) = warnings(job_with(*readings))
    assert (found.cause, found.hosts) == (cause, ("node1",))
    assert words in found.summary


@pytest.mark.parametrize(
    "readings",
    [
        [{}],
        [{"retired": 40}],
        [{"pcie": (0, 0), "most_pcie": (0, 0), "links_up": None, "counters": {}, "most_retired": 0}],
        [{}, {"throttled": "hardware slowdown"}, {}],
        [{"pcie": (2.5, 16)}, {"pcie": (2.5, 16)}, {}],
        [{"pcie": (16, 8), "most_pcie": (16, 8)}],
        [{"links_up": 0}],
        [{}, {"counters": {**COUNTS, "PCIe replays": 910}}],
        [{}, {"port": {"symbol_error": 501}}],
        [disk(free=0, writable=False)],
        [disk(size=0, free=0, inodes=0, free_inodes=0)],
        [disk(size=GIB // 16, free=GIB // 16)],
        [{"directory": Directory("/data", waited=0.25)}],
        [{"directory": Directory("/data", error=errno.EACCES)}],
        [{"limits": CgroupLimits(4, 4, 8 * GIB, 4096)}],
    ],
)
def test_what_is_normal_is_no_fault(readings):
    assert warnings(job_with(*readings)) == []


def test_a_port_is_held_against_the_same_port_of_like_hosts():
    job = job_with()
    (port,) = job.members[0].survey.rdma_ports
    slower = with_survey(job, 2, rdma_ports=(replace(port, rate=200),))
    (found,) = warnings(slower)
    assert found.summary == "On node2, mlx5_0:1 runs at 200 Gb/s, and on most other hosts at 400 Gb/s."
    other = with_survey(slower, 2, models=Hardware(cpus=64, cards=("15b3:101b",)))
    assert warnings(other) == []
    stated = cross_checks.EVERY_JOB["hardware"](other)
    assert (stated.outcome, "node2: network cards 15b3:101b" in stated.detail) == ("ok", True)


def test_only_a_reset_of_a_gpu_that_a_rank_takes_is_fatal():
    job = job_with({"recovery_action": 2})
    (fatal,) = health_checks.must_be_reset(job)
    assert (fatal.cause, fatal.confidence, fatal.ranks, fatal.hosts) == (
        "gpu-fault",
        "certain",
        (5,),
        ("node1",),
    )
    unused = with_survey(job, 1, visible_gpus=("GPU-0", "GPU-2", "GPU-3"))
    assert (health_checks.must_be_reset(unused), warnings(unused)) == ([], [])
    assert health_checks.must_be_reset(job_with({"recovery_action": 3, "uncorrected": 9})) == []


@pytest.mark.parametrize(("cause", "status"), [("gpu-fault", "failed"), ("cuda-error", "ok")])
def test_a_gpu_that_fails_the_trial_stops_a_job_whose_backend_is_unknown(cause, status):
    job = Job(inventory(), always(Failure("ECC", cause, "device", ranks=(2,)))).check()
    results = [job.result, BackendResult("gloo", Network())]
    builder = DecisionBuilder(job.machines, replace(OPTIONS, backend=None), StaticChecks(), results)
    assert builder.build(()).report.status == status


@pytest.mark.parametrize("visible", [("GPU-0", "GPU-1"), ("MIG-a", "MIG-b")])
def test_mig_is_named_with_its_instances(visible):
    job = inventory(1, 2)
    nvml = job.members[0].survey.nvml
    devices = (Gpu("GPU-0"), Gpu("GPU-1", mig=True, instances=("MIG-a", "MIG-b", "MIG-c")))
    job = with_survey(job, 0, nvml=replace(nvml, devices=devices), visible_gpus=visible)
    seen = host_checks.NCCL_JOB["MIG"](job.members[0], job)
    assert (seen.outcome, seen.detail.partition(",")[0]) == ("warning", "MIG splits GPU 1 into 3 instances")


def test_after_a_failure_only_what_is_new_is_evidence():
    before = reading(uncorrected=1)
    assert symptoms.since(before, reading(3600, uncorrected=1, port={"symbol_error": 600}), 1) == []
    after = reading(3600, uncorrected=1, recovery_action=1, port={"link_downed": 4}, **disk(free=0))
    assert symptoms.since(before, replace(after, gpus=after.gpus[:3]), 1) == [
        "GPU 3 (0000:13:00.0) no longer answers",
        "the driver asks for a reset for GPU 1 (0000:11:00.0)",
        "/work has only 0 B free of 1000 GiB",
        "mlx5_0:1 has counted 1 more link_downed",
    ]
    assert symptoms.since(before, MachineHealth(unread={"gpus": "late", "ports": "late"}), 1) == []


def test_slurm_is_given_the_nodes_that_are_weak_by_themselves():
    job = inventory(4)
    findings = [
        Finding("gpu-degraded", "likely", "", hosts=("node3",)),
        Finding("storage-stalled", "likely", "", hosts=("node2",)),
        Finding("slow-link", "likely", "", hosts=("node0", "node1"), pairs=(("node0", "node1"),)),
        Finding("disk-full", "likely", "", hosts=("node0", "node1", "node2", "node3")),
        Finding("cpu-limited", "likely", "", hosts=("node0",)),
    ]
    assert exclusion.for_slurm(job, findings) == ()
    for node in range(4):
        job = with_survey(job, node, platform="slurm", slurm_name=f"gpu{node}", hostname=f"ip-{node}.lab")
    assert exclusion.for_slurm(job, findings) == ("gpu2", "gpu3")
    assert exclusion.for_slurm(with_survey(job, 3, slurm_name="gpu0"), findings) == ("ip-2", "ip-3")
