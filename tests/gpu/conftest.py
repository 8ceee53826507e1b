"""Tests marked `gpu` take `node`, which is simulated unless --real-gpus is given. Those that need a fault
or a second host are marked `simulated`, and take `make_nodes`."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from rankup.host import gpus
from tests.gpu.simulator import Machine, SimulatedNode, torch_releases, why_not_set_up
from tests.support.needs import need


class RealNode:
    """This machine, where a test host would go."""

    python = sys.executable

    def __init__(self):
        self.gpus = gpus.visible_count()

    def command(self, *argv, cwd=None):
        return list(map(str, argv))

    def sh(self, script):
        return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout


def pytest_generate_tests(metafunc):
    if "torch_release" in metafunc.fixturenames:
        real = metafunc.config.getoption("real_gpus")
        releases = ["real"] if real else torch_releases() or ["none"]
        newest_only = metafunc.definition.get_closest_marker("one_torch")
        older = [] if newest_only else [pytest.param(each, marks=pytest.mark.slow) for each in releases[:-1]]
        metafunc.parametrize("torch_release", [*older, releases[-1]])


@pytest.fixture(autouse=True)
def jobs_take_plain_settings(monkeypatch, request):
    if not request.config.getoption("real_gpus"):
        for name in [name for name in os.environ if name.startswith(("NCCL_", "GLOO_", "CUDA_VISIBLE"))]:
            monkeypatch.delenv(name)


@pytest.fixture
def install(tmp_path_factory, torch_release):
    """`install(host, machine)` puts simulated GPUs into a test host or a container."""
    if torch_release == "real":
        pytest.skip("it needs a simulated machine")
    need(not why_not_set_up(), why_not_set_up())

    def install_on(host, machine, *, nccl=None, torch=True):
        directory = tmp_path_factory.mktemp("gpus")
        return SimulatedNode(host, machine, directory, torch_release if torch else None, nccl)

    return install_on


@pytest.fixture
def make_nodes(install, make_hosts):
    """`make_nodes(Machine(2), Machine(2))` gives two test hosts with those GPUs. Options go to `install`."""
    return lambda *machines, **options: list(
        map(partial(install, **options), make_hosts(len(machines)), machines)
    )


@pytest.fixture
def node(request, torch_release):
    """A healthy machine. Real ones may have a single GPU, which the jobs' `take_gpu` makes up for."""
    if torch_release != "real":
        return request.getfixturevalue("make_nodes")(Machine(request.config.getoption("simulated_gpus")))[0]
    real = RealNode()
    assert real.gpus, "--real-gpus was given, but NVML shows none"
    return real


@pytest.fixture
def start_without_torch(start, jobs, tmp_path_factory):
    """`start_without_torch(nodes, **settings)` gives a rank of jobs/without_torch.py for every GPU."""

    def start_ranks(nodes, **settings):
        places = [(node, gpu) for node in nodes for gpu in range(node.gpus)]
        command = ("python", jobs / "without_torch.py", tmp_path_factory.mktemp("meeting") / "id")
        env = {"NCCL_DEBUG": "INFO", **settings}
        return [
            start(*command, rank, len(places), gpu, host=node, env=env)
            for rank, (node, gpu) in enumerate(places)
        ]

    return start_ranks


@pytest.fixture
def jobs():
    return Path(__file__).with_name("jobs")
