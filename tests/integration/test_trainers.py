"""Accelerate, Lightning, the Transformers Trainer and DeepSpeed, each started as its users start it."""

import pytest

from tests.integration.outcomes import JOBS, assert_outcome, every_case, fault, need_package, options

pytestmark = pytest.mark.integration


@every_case
def test_accelerate_with_a_config_file_on_two_hosts(make_hosts, runs, tmp_path, case):
    need_package("accelerate")
    (tmp_path / "config.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 2\n"
        "machine_rank: 0\nmain_process_ip: node0\nmain_process_port: 29700\nrdzv_backend: static\n"
    )
    launch = ("--", "accelerate", "launch", "--config_file", "config.yaml", "--machine_rank")
    nodes = [
        runs.node(*options(case), *launch, rank, JOBS / "with_accelerate.py", host=host, env=fault(case))
        for rank, host in enumerate(make_hosts(2))
    ]
    assert_outcome(case, runs, *nodes)


def test_accelerate_moves_off_a_taken_port(make_hosts, runs, hold_port):
    need_package("accelerate")
    (host,) = make_hosts(1)
    owner = hold_port(host, 29500)
    launch = ("accelerate", "launch", "--multi_gpu", "--num_processes=2", JOBS / "with_accelerate.py")
    node = runs.node("--no-check", "--", *launch, host=host)
    assert node.wait() == 0, node.output
    assert (runs.report(node)["status"], runs.report(node)["cause"]) == ("repaired", "port-in-use")
    assert f"pid {owner.pid}" in node.stderr
    assert "already in use" not in node.stderr


@every_case
def test_lightning(make_hosts, runs, case):
    need_package("lightning")
    (host,) = make_hosts(1)
    node = runs.node(*options(case), "--", "python", JOBS / "with_lightning.py", host=host, env=fault(case))
    assert_outcome(case, runs, node)


@every_case
def test_the_transformers_trainer(make_hosts, runs, case):
    need_package("transformers")
    (host,) = make_hosts(1)
    launch = ("--", "torchrun", "--nproc_per_node", 2, JOBS / "with_trainer.py")
    assert_outcome(case, runs, runs.node(*options(case), *launch, host=host, env=fault(case)))


@every_case
def test_deepspeed(make_hosts, runs, tmp_path, case):
    need_package("deepspeed")
    (tmp_path / "hostfile").write_text("node0 slots=1\nnode1 slots=1\n")
    launch = (
        "--",
        "deepspeed",
        "--hostfile",
        "hostfile",
        "--no_ssh",
        "--master_addr",
        "node0",
        "--node_rank",
    )
    nodes = [
        runs.node(*options(case), *launch, rank, JOBS / "with_deepspeed.py", host=host, env=fault(case))
        for rank, host in enumerate(make_hosts(2))
    ]
    assert_outcome(case, runs, *nodes)
