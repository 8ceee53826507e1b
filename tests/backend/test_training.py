"""Real training under plain torchrun, with losses that match Gloo's."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from tests.support.processes import TORCHRUN

SCRIPT = Path(__file__).with_name("train.py")


def assert_losses_match(folder, ranks):
    for rank in range(ranks):
        results = json.loads((folder / f"{rank}.json").read_text())
        assert results["rankup"].keys() >= results["gloo"].keys() >= {"ddp", "sparse"}
        for name, losses in results["rankup"].items():
            assert losses == pytest.approx(results["gloo"][name.replace("hybrid", "fsdp2")], rel=1e-4), name
            assert losses[-1] < losses[0]


def test_ddp_and_fsdp2_on_two_hosts_of_two_ranks(start, make_hosts, tmp_path):
    hosts = make_hosts(2)
    for host in hosts:
        # Too small for any link, but conda's OpenMP keeps a page there for each process.
        host.sh("mount -o remount,size=28k /dev/shm")
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=node0"]
    jobs = [
        start(
            *TORCHRUN,
            *flags,
            f"--node-rank={index}",
            SCRIPT,
            tmp_path,
            host=host,
            env={"RANKUP_DEBUG": "INFO"},
        )
        for index, host in enumerate(hosts)
    ]
    for job in jobs:
        assert job.wait() == 0, job.output
        assert "via shared memory" in job.stderr
        assert "uses two levels" in job.stderr
    assert_losses_match(tmp_path, 4)


def weights_after_training_with(hook):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64 + size) for size in (0, 0, 0, 1)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    powersgd = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(powersgd if hook is powerSGD_hook.powerSGD_hook else None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for _ in range(10):
        optimizer.zero_grad()
        model(torch.randn(4, 64)).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize("hook", [default_hooks.fp16_compress_hook, powerSGD_hook.powerSGD_hook])
def test_ddp_hooks_that_chain_futures_keep_the_replicas_equal(make_ranks, hook):
    first, second, third = make_ranks(3).join().run(weights_after_training_with, hook)
    assert first == second == third


def test_importing_torch_loads_next_to_nothing_and_changes_nothing_for_other_backends(start):
    script = """
import sys, torch.distributed as dist
print(sorted(name for name in sys.modules if name.startswith("rankup.backend")))
from rankup.backend.autoload import register
register()
print(dist.Backend.backend_list.count("rankup"), dist.Backend.default_device_backend_map["cpu"])
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())
"""
    job = start(sys.executable, "-c", script, env={"GLOO_SOCKET_IFNAME": "lo"})
    without = start(
        sys.executable,
        "-c",
        script.replace("\nregister()", ""),
        env={"GLOO_SOCKET_IFNAME": "lo", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
    )
    assert without.wait() == 0, without.output
    assert job.wait() == 0, job.output
    assert [line for line in job.stdout.splitlines() if "[Gloo]" not in line] == [
        "['rankup.backend', 'rankup.backend.autoload']",
        "1 gloo",
        without.stdout.split()[-1],
    ]
