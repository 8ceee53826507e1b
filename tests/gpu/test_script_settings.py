"""The preflight finds a fault, and then the script makes settings of its own."""

from pathlib import Path

import pytest

from tests.gpu.simulator import Card, Machine

pytestmark = [pytest.mark.simulated, pytest.mark.one_torch, pytest.mark.slow]

JOB = Path(__file__).with_name("jobs") / "own_settings.py"


def finish(runs, processes):
    """The status of the job, and the line that each node's first rank has printed."""
    reports = [runs.report(process) for process in processes]
    assert [process.wait() for process in processes] == [0] * len(processes), processes[0].output
    (status,) = {report["status"] for report in reports}
    return status, [next(line for line in each.stdout.splitlines() if "summed" in line) for each in processes]


@pytest.mark.parametrize("choice", ["FIRST_GPU=1", "CUDA_VISIBLE_DEVICES=1,2"])
def test_a_script_that_picks_sound_gpus_gets_no_repair(make_nodes, runs, choice):
    (node,) = make_nodes(Machine(3, corrupting=[(0, 1)]))
    process = runs.node("--nproc-per-node=2", "--backend=nccl", JOB, choice, host=node)
    assert finish(runs, [process]) == ("ok", ["summed on nccl with []"])
    assert "NCCL_P2P_DISABLE=1" in process.stderr
    assert "the repair is withdrawn" in process.stderr


def test_a_script_whose_settings_do_not_avoid_the_fault_keeps_the_repair(make_nodes, runs):
    (node,) = make_nodes(Machine(2, corrupting=[(0, 1)]))
    process = runs.node("--nproc-per-node=2", JOB, "NCCL_P2P_DISABLE=0", host=node)
    assert finish(runs, [process]) == ("repaired", ["summed on nccl with ['NCCL_P2P_DISABLE=1']"])
    assert "overrides your NCCL_P2P_DISABLE=0" in process.stderr


def test_a_script_that_picks_the_sound_card_gets_no_repair(make_nodes, runs):
    nodes = make_nodes(Machine(1, cards=[Card(), Card()]), Machine(1, cards=[Card(silent=True), Card()]))
    processes = runs.on_hosts(nodes, JOB, "NCCL_IB_HCA=mlx5_1")
    assert finish(runs, processes) == ("ok", ["summed on nccl with ['NCCL_IB_HCA=mlx5_1']"] * 2)
    assert all("the repair is withdrawn" in each.stderr for each in processes)


def test_a_script_that_sets_the_wrong_gid_again_still_trains(make_nodes, runs):
    nodes = make_nodes(*[Machine(1, cards=[Card(addresses=("link-local", "stray", "routed"))])] * 2)
    processes = runs.on_hosts(nodes, JOB, "NCCL_IB_GID_INDEX=3")
    assert finish(runs, processes) == ("repaired", ["summed on nccl with ['NCCL_IB_GID_INDEX=5']"] * 2)
