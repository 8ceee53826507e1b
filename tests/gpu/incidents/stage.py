"""The machines and processes of one incident."""

import contextlib
import io
import itertools
import json
import re
import time
from pathlib import Path

from rankup import explain
from tests.gpu.simulator import SimulatedNode
from tests.support.hosts import Network
from tests.support.processes import Process, rankup_on

SCRIPTS = Path(__file__).with_name("scripts")
# A healthy job here prints within a second or two of what comes before a hang.
SILENCE = 10
PATIENCE = 300


class Stage(contextlib.ExitStack):
    """All output stays in `directory`. Leaving the stage ends every process."""

    def __init__(self, directory, torch_release):
        super().__init__()
        self.directory, self._torch_release, self._numbers = directory, torch_release, itertools.count()
        self.seconds = 0.0

    def hosts(self, count):
        network = Network(count, self.directory)
        self.callback(network.close)
        return network.hosts

    def install(self, host, machine, *, torch=True):
        directory = self.directory / f"machine-{next(self._numbers)}"
        return SimulatedNode(host, machine, directory, self._torch_release if torch else None)

    def start(self, node, *command, env=None):
        stem = self.directory / f"output-{next(self._numbers)}"
        private = {name: str(self.directory / "home") for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME")}
        process = Process(command, stem, host=node, env={**private, **(env or {})}, cwd=SCRIPTS)
        self.callback(process.close)
        return process

    def with_rankup(self, *launches, env=None):
        """Runs each (node, command) with `rankup run --` in front, and gives their processes and reports."""
        started, processes, paths = time.monotonic(), [], []
        for node, command in launches:
            paths.append(self.directory / f"report-{next(self._numbers)}.json")
            words = (*rankup_on(node), "run", f"--report={paths[-1]}", "--", *command)
            processes.append(self.start(node, *words, env=env))
        for process, path in zip(processes, paths, strict=True):
            process.wait(PATIENCE)
            assert path.exists(), f"rankup wrote no report:\n{process.output}"
        self.seconds = time.monotonic() - started
        return processes, [json.loads(path.read_text()) for path in paths]


def assert_fails(process, *patterns):
    """Gives what the patterns have found in its output."""
    assert process.wait(PATIENCE), f"it did not fail:\n{process.output}"
    found = [re.search(pattern, process.output) for pattern in patterns]
    assert all(found), f"it failed without one of {patterns}:\n{process.output}"
    return "; ".join(match[0] for match in found)


def assert_hangs(process):
    """It goes on running, and falls silent."""
    while True:
        before = process.output
        time.sleep(SILENCE)
        assert process.popen.poll() is None, f"it did not hang:\n{process.output}"
        if process.output == before:
            return


def assert_explained(causes, *processes):
    """`rankup explain` finds the same causes in what the user saw."""
    report = explain(io.BytesIO("".join(each.output for each in processes).encode()))
    found = {finding.cause for finding in report.findings}
    assert found == causes, f"explain finds {found} in the symptom, and not {causes}"


def assert_repaired(processes, reports, causes, ranks):
    """Gives the repairs that were applied, in brief."""
    output = "".join(process.output for process in processes)
    assert not any(process.wait() for process in processes), f"the job failed:\n{output}"
    assert {report["status"] for report in reports} == {"repaired"}, f"nothing was repaired:\n{output}"
    findings = reports[0]["findings"]
    assert {finding["cause"] for finding in findings} == causes, f"the causes are not {causes}:\n{output}"
    right = sorted(map(int, re.findall(r"rank (\d+) has the right sums", output)))
    assert right == list(range(ranks)), f"only ranks {right} have the right sums:\n{output}"
    applied = [remedy for finding in findings for remedy in finding["remedies"] if remedy["applied"]]
    return "; ".join(dict.fromkeys(map(_in_brief, applied)))


def _in_brief(remedy):
    settings = " ".join(f"{name}={value}" for name, value in remedy["env"].items())
    return settings or re.split("[.,] ", remedy["summary"])[0].rstrip(".")
