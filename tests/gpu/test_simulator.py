"""The simulator itself, without rankup: it must compute rightly, and break only where it is told to."""

import pytest

from tests.gpu.simulator import Machine
from tests.support.processes import free_port


def torchrun(start, nodes, *words, nproc, env=None):
    port = free_port()
    place = ("--nnodes", len(nodes), "--master-addr", nodes[0].name, "--master-port", port)
    return [
        start("torchrun", *place, "--node-rank", index, "--nproc-per-node", nproc, *words, host=node, env=env)
        for index, node in enumerate(nodes)
    ]


@pytest.mark.simulated
def test_values_are_right_over_p2p_and_sockets(make_nodes, start, jobs):
    nodes = make_nodes(Machine(2), Machine(2))
    processes = torchrun(start, nodes, jobs / "collectives.py", nproc=2, env={"NCCL_DEBUG": "INFO"})
    for process in processes:
        assert process.wait() == 0, process.output
        assert process.stdout.count("all values are right") == 2
        assert "via P2P/CUMEM" in process.stdout
        assert "via NET/Socket" in process.stdout


@pytest.mark.simulated
@pytest.mark.one_torch
@pytest.mark.parametrize(
    ("gpus", "env", "transport"),
    [
        (3, {"NCCL_P2P_DISABLE": "1", "NCCL_PROTO": "LL"}, "via SHM"),
        (1, {"NCCL_ALGO": "Tree", "NCCL_PROTO": "Simple"}, "via NET/Socket"),
    ],
    ids=["shared memory", "three ranks on one GPU"],
)
def test_values_are_right_with_other_settings(make_nodes, start, jobs, gpus, env, transport):
    nodes = make_nodes(Machine(gpus))
    (process,) = torchrun(start, nodes, jobs / "collectives.py", nproc=3, env={"NCCL_DEBUG": "INFO", **env})
    assert process.wait() == 0, process.output
    assert process.stdout.count("all values are right") == 3
    assert transport in process.stdout
    assert "via P2P" not in process.stdout


@pytest.mark.simulated
@pytest.mark.one_torch
def test_a_corrupting_link_shows_in_the_values(make_nodes, start, jobs):
    nodes = make_nodes(Machine(2, corrupting=[(0, 1)]))
    (process,) = torchrun(start, nodes, jobs / "collectives.py", nproc=2)
    assert process.wait() != 0
    assert "Tensor-likes are not close" in process.stderr


@pytest.mark.simulated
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
