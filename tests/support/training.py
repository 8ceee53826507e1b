import os
import re
import subprocess

import pytest

from tests.support.processes import TORCHRUN
from tests.support.runs import RESUMING_JOB

JOB = (RESUMING_JOB, 30)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The weights that two ranks end with under torchrun."""
    argv = map(str, [*TORCHRUN, "--standalone", "--nproc-per-node=2", *JOB])
    done = subprocess.run(list(argv), cwd=tmp_path_factory.mktemp("plain"), capture_output=True, text=True)
    return re.search(r"weights \w{16}", done.stdout)[0]


class Training:
    """A job that pauses before steps 12 and 22, where a test strikes it."""

    words = JOB

    def __init__(self, directory, runs, weights):
        self._directory, self._runs, self._weights = directory, runs, weights

    def pause_at(self, *steps):
        for step in steps:
            (self._directory / f"pause-{step}").touch()

    def paused(self, node, step):
        """The process of the rank on `node`, once it has got there."""
        node.wait_for(f"pauses before step {step} as")
        return int(re.search(rf"pauses before step {step} as process (\d+)", node.stdout)[1])

    def go_on(self, step):
        (self._directory / f"pause-{step}").unlink()

    def signal(self, node, step, number):
        os.kill(self.paused(node, step), number)
        self.go_on(step)

    def cut_power(self, node, host, step):
        self.paused(node, step)
        host.lose_power()
        self.go_on(step)

    def assert_recovers(self, nodes, hosts, causes):
        for node in nodes:
            report = self._runs.report(node)
            assert (node.wait(), report["status"]) == (0, "ok"), node.output
            assert [each["cause"] for each in report["attempts"]] == [*causes, "healthy"], node.output
            assert self._weights in node.stdout
        assert [host.processes() for host in hosts] == [[]] * len(hosts)


@pytest.fixture
def training(tmp_path, runs, undisturbed):
    return Training(tmp_path, runs, undisturbed)
