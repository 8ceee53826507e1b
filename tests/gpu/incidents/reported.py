"""Incidents from public reports. Each takes a stage, and gives the symptom and what rankup did about it."""

from tests.gpu.incidents.stage import (
    LOGGED,
    assert_explained,
    assert_fails,
    assert_hangs,
    assert_repaired,
    assert_trained,
)
from tests.gpu.simulator import Machine, every_link
from tests.support.mpi import MPI_SETTINGS, reaching

SYN_RETRIES = "/proc/sys/net/ipv4/tcp_syn_retries"


def accelerate_hangs(stage):
    """Accelerate on 4 GPUs whose PCIe links lose P2P writes"""
    (host,) = stage.hosts(1)
    node = stage.install(host, Machine(4, per_switch=2, swallowing=every_link(4), acs=True))
    flags = ("--multi_gpu", "--num_processes=4", "--main_process_port=29500")
    command = ("accelerate", "launch", *flags, "with_accelerate.py")

    first = stage.start(node, *command, env=LOGGED)
    first.wait_for("preparing the model", times=4)
    first.wait_for("Init COMPLETE", times=4)
    assert_hangs(first)
    assert "the model is ready" not in first.output, first.output
    # The hung job still holds its port, for this retry and for rankup's.
    retry = stage.start(node, *command)
    assert_fails(retry, "port `29500`, but another process is utilizing it")
    assert_explained({"p2p-hang", "port-in-use"}, first, retry)

    processes, reports = stage.with_rankup((node, command))
    assert f"pid {first.pid}" in processes[0].stderr, f"the port's owner is not named:\n{processes[0].stderr}"
    assert_trained(processes, ranks=4)
    repair = assert_repaired(
        processes, reports, {"p2p-hang", "port-in-use"}, r"MASTER_PORT=\d+; NCCL_P2P_DISABLE=1"
    )
    return "prepare(model) hangs after Init COMPLETE; the retry dies on port 29500", repair


def ten_gpus(stage):
    """mp.spawn on 10 GPUs that can map 8 peers each, 9 of them joined by a display server"""
    (host,) = stage.hosts(1)
    node = stage.install(host, Machine(10, per_switch=5, peer_limit=8, display=range(9)))
    command = ("python", "with_spawn.py", "--dist-url=tcp://127.0.0.1:23456")

    failing = stage.start(node, *command)
    symptom = assert_fails(failing, "unhandled cuda error")
    assert_explained({"p2p-limit"}, failing)

    processes, reports = stage.with_rankup((node, command))
    assert_trained(processes, ranks=10)
    return symptom, assert_repaired(processes, reports, {"p2p-limit"}, "NCCL_P2P_DISABLE=1")


def cloud_firewall(stage):
    """tcp:// on two hosts whose firewalls leave only the master port open"""
    hosts = stage.hosts(2)
    launches = []
    for rank, host in enumerate(hosts):
        host.allow_inbound_only(8894)
        place = ("--dist-url=tcp://node0:8894", "--world-size=2", f"--rank={rank}")
        launches.append((stage.install(host, Machine(1)), ("python", "with_spawn.py", *place)))

    # The user waited 410 s for three connections to time out, and current NCCL would try 35. Here it tries
    # three, of 3 s each.
    hosts[1].sh(f"echo 1 > {SYN_RETRIES}")
    first, second = (
        stage.start(node, *command, env={"NCCL_SOCKET_RETRY_CNT": "2"}) for node, command in launches
    )
    # The user's NCCL 2.10 called this an unhandled system error. From 2.13 it is a remote error.
    symptom = assert_fails(
        second, "remote process exited or there was a network error", "Connection timed out"
    )
    assert_explained({"peer-unreachable"}, second)
    first.close()
    hosts[1].sh(f"echo 6 > {SYN_RETRIES}")  # Linux's default

    processes, reports = stage.with_rankup(*launches)
    assert_trained(processes, ranks=2)
    swaps = "; ".join(f"Use rankup's own backend in place of {each}" for each in ("Gloo", "NCCL"))
    return symptom, assert_repaired(processes, reports, {"peer-unreachable"}, swaps)


def two_pods(stage):
    """torchrun on NCCL 2.21.5 in two host-network containers, each with 2 of the host's 4 GPUs"""
    (host,) = stage.hosts(1)
    launches = []
    for rank, hidden in enumerate([(2, 3), (0, 1)]):
        pod = stage.install(host.container(), Machine(4, hidden=hidden))
        pod.downgrade_nccl()  # only 2.18.3 to 2.21.5 have this fault
        place = ("--nnodes=2", f"--node-rank={rank}", "--master-addr=node0", "--nproc-per-node=2")
        launches.append((pod, ("torchrun", *place, "with_torchrun.py")))

    first, second = (stage.start(pod, *command, env=LOGGED) for pod, command in launches)
    symptom = assert_fails(first, "unhandled system error", r"nvmlDeviceGetHandleByPciBusId\(\) failed")
    assert_fails(second)
    assert_explained({"gpu-visibility"}, first, second)

    processes, reports = stage.with_rankup(*launches)
    assert_trained(processes, ranks=4)
    return symptom, assert_repaired(
        processes, reports, {"gpu-visibility"}, r"NCCL_HOSTID=\S+(; NCCL_HOSTID=\S+)?"
    )


def mpi_without_torch(stage):
    """mpiexec with NCCL and no torch, where one host's NVML no longer fits its driver"""
    hosts = stage.hosts(2)
    sick = stage.install(hosts[0], Machine(2, nvml_mismatch=True), torch=False)
    healthy = stage.install(hosts[1], Machine(2), torch=False)
    alone = ("mpiexec", "-n", 2, "python", "with_mpi.py")
    across = ("mpiexec", "-n", 4, "-H", "node0:2,node1:2", *reaching(healthy, stage.directory), *alone[3:])

    failing = stage.start(sick, *alone, env=MPI_SETTINGS)
    symptom = assert_fails(failing, "NcclError: unhandled system error")
    assert "mismatch" not in failing.output, f"the cause is not hidden:\n{failing.output}"
    frozen = stage.start(sick, *across, env=MPI_SETTINGS)
    frozen.wait_for("NcclError")
    assert_hangs(frozen)
    frozen.close()

    for command in (alone, across):
        (process,), (report,) = stage.with_rankup((sick, command), env=MPI_SETTINGS)
        finding = report["findings"][0]
        assert process.wait(), process.output
        assert (finding["cause"], finding["hosts"]) == ("driver-mismatch", ["node0"]), process.output
        assert any("Driver/library version mismatch" in line["text"] for line in finding["evidence"]), (
            process.output
        )
    return f"{symptom}; across hosts it freezes", f"names {finding['cause']} on node0"


INCIDENTS = (accelerate_hangs, ten_gpus, cloud_firewall, two_pods, mpi_without_torch)
