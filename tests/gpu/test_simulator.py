"""The simulator itself, without rankup: it must compute rightly, and break only where it is told to."""

import re
from pathlib import Path

import pytest

from rankup.host import rdma
from tests.gpu.simulator import Card, Machine
from tests.support.processes import eventually

pytestmark = pytest.mark.simulated

ROCE = Machine(1, cards=[Card()])
STATUS_12 = r"Got completion from peer 198\.18\.0\.\d<\d+> with status=IBV_WC_RETRY_EXC_ERR\(12\)"
NCCL_OF_TORCH = {"2.14.1": "2.30.7", "2.16.0": "2.32.3"}
PAT_AND_TREE = "allgather:pat;reducescatter:pat;allreduce:tree"


def roce(**card):
    return Machine(1, cards=[Card(**card)])


def transports(ranks):
    """Those of a job whose values are right."""
    for rank in ranks:
        assert (rank.wait(), "all values are right" in rank.stdout) == (0, True), rank.output
    return set(re.findall(r" via (P2P/\w+|SHM|NET/Socket|NET/IB/\d(?:/GDRDMA)?)", output_of(ranks)))


def output_of(ranks):
    return "".join(rank.output for rank in ranks)


def await_failure(ranks, pattern):
    eventually(
        lambda: re.search(pattern, output_of(ranks)) or all(rank.popen.poll() is not None for rank in ranks)
    )
    assert re.search(pattern, output_of(ranks)), output_of(ranks)


@pytest.mark.slow
def test_torch_has_right_values_on_its_own_nccl(make_nodes, start, jobs, torch_release):
    nodes = make_nodes(Machine(2, cards=[Card()]), Machine(2, cards=[Card()]))
    torchrun = ("torchrun", "--nnodes=2", "--master-addr=node0", "--nproc-per-node=2")
    launchers = [
        start(
            *torchrun, f"--node-rank={index}", jobs / "collectives.py", host=node, env={"NCCL_DEBUG": "INFO"}
        )
        for index, node in enumerate(nodes)
    ]
    assert transports(launchers) == {"P2P/CUMEM", "NET/IB/0/GDRDMA"}
    assert output_of(launchers).count("all values are right") == 4
    assert f"NCCL version {NCCL_OF_TORCH[torch_release]}+" in launchers[0].stdout


HEALTHY = {
    "sockets": ([Machine(2), Machine(1)], {}, {"P2P/CUMEM", "NET/Socket"}),
    "legacy IPC": (
        [Machine(3, cumem_fails=["sharing"])],
        {"NCCL_CUMEM_ENABLE": "0", "NCCL_PROTO": "LL"},
        {"P2P/IPC"},
    ),
    "shared memory": ([Machine(3)], {"NCCL_P2P_DISABLE": "1", "NCCL_PROTO": "LL128"}, {"SHM"}),
    "no cuMem on the host": (
        [Machine(2, cumem_fails=["host-allocation"])],
        {"NCCL_P2P_DISABLE": "1"},
        {"SHM"},
    ),
    "PAT and trees on two cards": (
        [Machine(1, cards=[Card(), Card()])] * 4,
        {"NCCL_ALGO": PAT_AND_TREE},
        {"NET/IB/0/GDRDMA", "NET/IB/1/GDRDMA"},
    ),
    "no GPUDirect": ([Machine(1, cards=[Card()], gpudirect="absent")] * 2, {}, {"NET/IB/0"}),
    "a port that is down": ([Machine(1, cards=[Card(down=True), Card()])] * 2, {}, {"NET/IB/0/GDRDMA"}),
    "the GID after a stray one": (
        [roce(addresses=("link-local", "stray", "routed"))] * 2,
        {"NCCL_IB_GID_INDEX": "5"},
        {"NET/IB/0/GDRDMA"},
    ),
}


@pytest.mark.one_torch
@pytest.mark.parametrize(("machines", "settings", "expected"), HEALTHY.values(), ids=HEALTHY)
def test_values_are_right(make_nodes, start_without_torch, machines, settings, expected):
    assert transports(start_without_torch(make_nodes(*machines, torch=False), **settings)) == expected


@pytest.mark.one_torch
def test_values_are_right_on_the_kernels_of_nccl_2_21(make_nodes, start_without_torch):
    nodes = make_nodes(Machine(2), Machine(2), torch=False, nccl="2.21.5")
    assert transports(start_without_torch(nodes)) == {"P2P/CUMEM", "NET/Socket"}


FAULTS = {
    "a corrupting link": ([Machine(2, corrupting=[(0, 1)])], {}, r"all-reduce 0 of \d+ bytes is wrong"),
    "too many peers": ([Machine(3, peer_limit=1, display=(0, 1))], {}, "peer mapping resources exhausted"),
    "cuMem sharing": ([Machine(2, cumem_fails=["sharing"])], {}, "Cuda failure 1 'invalid argument'"),
    "an empty GID": (
        [ROCE, ROCE],
        {"NCCL_IB_GID_INDEX": "5"},
        "ibv_modify_qp failed with 61 .* local GID ::,",
    ),
    "a link-local GID": (
        [ROCE, ROCE],
        {"NCCL_IB_GID_INDEX": "1", "NCCL_IB_MQP_RETRY_CNT": "1"},
        "ibv_modify_qp failed with 110 .* local GID fe80::",
    ),
    "a stray GID": ([ROCE, roce(addresses=("link-local", "stray", "routed"))], {}, STATUS_12),
    "a silent card": ([ROCE, roce(silent=True)], {}, STATUS_12),
    "broken GPUDirect": ([Machine(1, cards=[Card()], gpudirect="broken")] * 2, {}, "LOC_PROT_ERR|REM_OP_ERR"),
    "memlock": (
        [Machine(1, cards=[Card()], memlock=(65536, 65536))] * 2,
        {},
        "ibv_reg_mr.* Cannot allocate memory",
    ),
}


@pytest.mark.one_torch
@pytest.mark.parametrize(("machines", "settings", "symptom"), FAULTS.values(), ids=FAULTS)
def test_a_fault_shows(make_nodes, start_without_torch, machines, settings, symptom):
    await_failure(start_without_torch(make_nodes(*machines, torch=False), **settings), symptom)


@pytest.mark.one_torch
def test_a_fault_that_strikes_once_spares_the_next_job(make_nodes, start_without_torch):
    nodes = make_nodes(ROCE, roce(fails_once=True), torch=False)
    await_failure(ranks := start_without_torch(nodes), STATUS_12)
    for rank in ranks:
        rank.close()
    assert transports(start_without_torch(nodes)) == {"NET/IB/0/GDRDMA"}


@pytest.mark.one_torch
def test_a_job_hears_of_its_port_and_outlasts_a_flap(make_nodes, start_without_torch):
    nodes = make_nodes(ROCE, roce(silent=True), torch=False)
    # The cards retry for ever, and the job stands still until the port is back.
    ranks = start_without_torch(nodes, NCCL_IB_TIMEOUT="0")
    ranks[1].wait_for("Connected all")
    nodes[1].kill_card(0)
    ranks[1].wait_for("mlx5_0:1 Got non-fatal async event: port error")
    assert nodes[1].sh("cat /sys/class/infiniband/mlx5_0/ports/1/state") == "1: DOWN\n"
    nodes[1].revive_card(0)
    assert transports(ranks) == {"NET/IB/0/GDRDMA"}


@pytest.mark.one_torch
def test_rankup_reads_the_cards_from_sysfs(make_nodes):
    cards = [Card(addresses=("link-local", "empty", "routed")), Card(down=True)]
    (node,) = make_nodes(Machine(1, cards=cards), torch=False)
    ports = rdma.read(Path(f"/proc/{node.pid}/root"))
    assert [(str(port), port.active, port.routable_gids) for port in ports] == [
        ("mlx5_0:1", True, [5]),
        ("mlx5_1:1", False, [3]),
    ]


@pytest.mark.one_torch
def test_a_kernel_that_the_simulator_lacks_ends_the_process(make_nodes, start_without_torch):
    ranks = start_without_torch(make_nodes(*[Machine(1)] * 5, torch=False), NCCL_ALGO=PAT_AND_TREE)
    await_failure(ranks, "the simulated machine lacks PAT on more than 4 ranks")


@pytest.mark.one_torch
def test_the_cpu_runs_ahead_of_a_gpu_that_has_stopped(make_nodes, start, tmp_path):
    (node,) = make_nodes(Machine(2))
    script = """
import os, time, torch
stopped, running = torch.ones(4, device="cuda:0"), torch.ones(4, device="cuda:1")
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.02)
results = [(tensor * 2).sum() for tensor in (stopped, running)]
print(results[1].item(), torch.cuda.current_stream(0).query(), flush=True)
os._exit(0)
"""
    process = start("python", "-c", script, host=node)
    process.wait_for("ready")
    node.stop_gpu(0)
    (tmp_path / "go").touch()
    assert process.wait() == 0, process.output
    assert process.stdout.split() == ["ready", "8.0", "False"]
