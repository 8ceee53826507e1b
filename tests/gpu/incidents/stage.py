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
LOGGED = {"NCCL_DEBUG": "INFO"}


class Stage(contextlib.ExitStack):
    """All output stays in `directory`. Leaving the stage ends every process."""

    def __init__(self, directory, torch_release):
        super().__init__()
        self.directory, self._torch_release, self._numbers = directory, torch_release, itertools.count()
        self.seconds = self._rankup_started = 0.0

    def hosts(self, count):
        network = Network(count, self.directory)
        self.callback(network.close)
        return network.hosts

    def install(self, host, machine, *, torch=True, nccl=None):
        directory = self.directory / f"machine-{next(self._numbers)}"
        return SimulatedNode(host, machine, directory, self._torch_release if torch else None, nccl)

    def start(self, node, *command, env=None):
        stem = self.directory / f"output-{next(self._numbers)}"
        private = {name: str(self.directory / "home") for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME")}
        process = Process(command, stem, host=node, env={**private, **(env or {})}, cwd=SCRIPTS)
        self.callback(process.close)
        return process

    def start_rankup(self, node, *words, env=None):
        """Starts `rankup run`. The process has the path of its `report`."""
        report = self.directory / f"report-{next(self._numbers)}.json"
        process = self.start(node, *rankup_on(node), "run", f"--report={report}", *words, env=env)
        process.report, self._rankup_started = report, time.monotonic()
        return process

    def reports(self, processes):
        """Waits for them to end."""
        for process in processes:
            process.wait(PATIENCE)
            assert process.report.exists(), f"rankup wrote no report:\n{process.output}"
        self.seconds = time.monotonic() - self._rankup_started
        return [json.loads(process.report.read_text()) for process in processes]

    def assert_on_rdma(self, processes):
        """NCCL's log is in their output if the user has asked for it, and else in the run directories."""
        kept = self.directory.glob("home/rankup/runs/*/**/nccl.*.log")
        log = "".join([*(process.output for process in processes), *(path.read_text() for path in kept)])
        networks = set(re.findall(r"NCCL INFO Channel .* via NET/(\w+)", log))
        assert networks == {"IB"}, f"the job ran over {networks}:\n{processes[0].stderr}"

    def with_rankup(self, *launches, env=None):
        """Runs each (node, command) with `rankup run --` in front, and gives their processes and reports."""
        processes = [self.start_rankup(node, "--", *command, env=env) for node, command in launches]
        return processes, self.reports(processes)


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


def assert_trained(processes, ranks):
    output = "".join(process.output for process in processes)
    assert not any(process.wait() for process in processes), f"the job failed:\n{output}"
    right = sorted(map(int, re.findall(r"rank (\d+) has the right sums", output)))
    assert right == list(range(ranks)), f"only ranks {right} have the right sums:\n{output}"


def assert_repaired(processes, reports, causes, repair):
    """`repair` is a pattern for all that was applied, in brief, which this gives."""
    output = "".join(process.stderr for process in processes)
    assert {report["status"] for report in reports} == {"repaired"}, f"nothing was repaired:\n{output}"
    assert {each["cause"] for each in reports[0]["findings"]} == causes, (
        f"the causes are not {causes}:\n{output}"
    )
    applied = repairs_in(reports)
    assert re.fullmatch(repair, applied), f"the repair is {applied!r}, and not {repair!r}:\n{output}"
    return applied


def repairs_in(reports):
    findings = [finding for report in reports for finding in report["findings"] + report["warnings"]]
    applied = [remedy for finding in findings for remedy in finding["remedies"] if remedy["applied"]]
    return "; ".join(sorted(set(map(_in_brief, applied))))


def _in_brief(remedy):
    settings = " ".join(f"{name}={value}" for name, value in remedy["env"].items())
    return settings or re.split("[.,] ", remedy["summary"])[0].rstrip(".")
