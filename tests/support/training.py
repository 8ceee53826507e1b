"""Strikes a job that resumes from its checkpoint, and checks how it ends."""

import functools
import os
import re
import subprocess
import tempfile

from tests.support.processes import TORCHRUN
from tests.support.runs import RESUMING_JOB

STEPS = 30


@functools.cache
def undisturbed(steps, ranks):
    """The weights that the job ends with under torchrun."""
    argv = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}", RESUMING_JOB, str(steps)]
    with tempfile.TemporaryDirectory() as directory:
        done = subprocess.run(argv, cwd=directory, capture_output=True, text=True, check=True)
    return re.search(r"weights \w{16}", done.stdout)[0]


class Training:
    """A job of two ranks, which pauses where a test wants to strike it."""

    words = (RESUMING_JOB, STEPS)

    def __init__(self, directory, runs):
        self._directory, self._runs = directory, runs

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
            assert undisturbed(STEPS, 2) in node.stdout
        assert [host.processes() for host in hosts] == [[]] * len(hosts)
