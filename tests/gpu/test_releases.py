"""A healthy job is `ok` with no warning, on each release of NCCL. `make test-releases` sets up more."""

import io
import json
import os

import pytest

from rankup import explain
from tests.gpu.simulator import Card, Machine, software
from tests.support.processes import rankup_on

# CI takes the log with the most lines.
CASES = {"RDMA-INFO": ([Card()], "INFO")}
if os.environ.get("EVERY_CASE"):
    CASES |= {"RDMA-WARN": ([Card()], "WARN"), "sockets-INFO": ([], "INFO"), "sockets-WARN": ([], "WARN")}
pytestmark = [
    pytest.mark.simulated,
    pytest.mark.slow,
    pytest.mark.parametrize(("cards", "level"), CASES.values(), ids=CASES),
]


def assert_explained_as_healthy(processes):
    output = "".join(process.output for process in processes)
    assert not any(process.wait() for process in processes), output
    report = explain(io.BytesIO("".join(process.output for process in processes).encode()))
    assert (report.status, report.findings, report.warnings) == ("ok", (), ()), output


@pytest.mark.one_torch
@pytest.mark.parametrize("release", software.nccl_releases())
def test_explain(make_nodes, start_without_torch, release, cards, level):
    nodes = make_nodes(*[Machine(2, cards=cards)] * 2, torch=False, nccl=release)
    ranks = start_without_torch(nodes, NCCL_DEBUG=level)
    assert_explained_as_healthy(ranks)
    assert f"NCCL version {release}+" in ranks[0].stdout


def test_check(make_nodes, start, cards, level):
    flags = ("check", "--json", "--backend=nccl", "--nnodes=2", "--master-addr=node0")
    checks = [
        start(*rankup_on(node), *flags, f"--node-rank={rank}", host=node, env={"NCCL_DEBUG": level})
        for rank, node in enumerate(make_nodes(*[Machine(1, cards=cards)] * 2))
    ]
    assert not any(check.wait() for check in checks), checks[0].output
    report = json.loads(checks[0].stdout)
    assert (report["status"], report["findings"], report["warnings"]) == ("ok", [], [])
    assert {link["transport"].split("/")[1] for link in report["links"]} == {"IB" if cards else "Socket"}


def test_run(make_nodes, runs, jobs, cards, level):
    hosts = make_nodes(*[Machine(1, cards=cards)] * 2)
    nodes = runs.on_hosts(hosts, jobs / "many_groups.py", "nccl", env={"NCCL_DEBUG": level})
    for node in nodes:
        report = runs.report(node)
        assert (report["status"], report["findings"], report["warnings"]) == ("ok", [], []), node.output
        assert "backends nccl" in node.stdout
    assert_explained_as_healthy(nodes)
