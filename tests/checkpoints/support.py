"""Runs the scripts of jobs/ with faults, and without."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = Path(__file__).with_name("jobs")
PATIENCE = 280
ENV = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def command(script, *args):
    starts_its_ranks = script == "with_lightning.py"
    return [
        sys.executable,
        *([] if starts_its_ranks else [JOBS / "forked.py"]),
        JOBS / script,
        *map(str, args),
    ]


def weights(output):
    return re.search(r"weights (\w{16})", output)[1]


def without_rankup(directory, *job):
    env = {**os.environ, **ENV}
    done = subprocess.run(command(*job), cwd=directory, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return weights(done.stdout)


@functools.cache
def undisturbed(*job):
    with tempfile.TemporaryDirectory() as directory:
        return without_rankup(directory, *job)


class Jobs:
    def __init__(self, runs):
        self._runs = runs

    def run(self, flags, job, faults="", status=0):
        env = {**ENV, "FAULTS": faults}
        node = self._runs.node("--no-check", *flags.split(), "--", *command(*job), env=env)
        assert node.wait(PATIENCE) == status, node.output
        return node

    def steps(self, node):
        """Of each attempt, the step that it resumed and the steps that it lost."""
        return [(each["resumed_step"], each["steps_lost"]) for each in self._runs.report(node)["attempts"]]

    def report(self, node):
        return self._runs.report(node)
