"""Recovery on torch's own NCCL process groups."""

import pytest

from tests.gpu.simulator import Machine
from tests.support.runs import EVALUATING_JOB


@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.one_torch
@pytest.mark.timeout(600)
def test_a_node_whose_gpu_stops_fails_a_fresh_check_and_is_replaced_by_a_spare(runs, make_nodes, training):
    hosts = make_nodes(Machine(1), Machine(1), Machine(1))
    flags = ("--recover", "--stall-after=3", "--kill-after=20", *training.words)
    training.pause_at(12)
    nodes = runs.on_hosts(hosts[:2], *flags)
    spare = runs.node("--nnodes=2", "--master-addr=node0", "--spare", *flags, host=hosts[2])
    training.paused(nodes[1], 12)
    hosts[1].stop_gpu(0, after_sending=True)
    training.go_on(12)
    assert nodes[1].wait(400) == 75, nodes[0].output
    training.assert_recovers([nodes[0], spare], hosts, ["rank-stalled"])
    first, second = runs.report(nodes[0])["attempts"]
    assert (first["hosts"], second["nodes"]) == (["node1"], ["node0", "node2"])


@pytest.mark.slow
def test_a_stall_ends_at_its_groups_timeout_though_torchs_watchdog_does_not_act(runs, node):
    flags = ("--recover", "--no-check", "--stall-after=3", "--nproc-per-node=2")
    job = runs.node(*flags, EVALUATING_JOB, 20, host=node, env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"})
    first, second = runs.report(job)["attempts"]
    assert (job.wait(), first["cause"], first["ranks"], second["cause"]) == (
        0,
        "rank-stalled",
        [1],
        "healthy",
    )
    assert first["lost_seconds"] > 19
