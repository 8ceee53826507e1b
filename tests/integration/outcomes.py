"""The three ways in which every launcher is tried."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.needs import need

JOBS = Path(__file__).with_name("jobs")
# The options of rankup and the fault. Only the healthy run pays for a preflight.
CASES = {
    "healthy": ((), ""),
    "fault": (("--no-check",), "raise"),
    "our backend": (("--no-check", "--backend=rankup"), ""),
}
every_case = pytest.mark.parametrize("case", CASES)


def need_package(name):
    need(importlib.util.find_spec(name), f"{name} is not installed")


def options(case):
    return CASES[case][0]


def fault(case):
    return {"FAULT": CASES[case][1]}


def assert_outcome(case, runs, *nodes, backend="gloo"):
    statuses = [node.wait() for node in nodes]
    output = "".join(node.output for node in nodes)
    report = runs.report(nodes[0])
    if case == "fault":
        assert all(statuses), output
        assert (report["cause"], report["findings"][0]["ranks"]) == ("user-exception", [1]), output
        assert "raised ValueError: bad batch" in output
        assert output.count("Traceback") == len(nodes), output
        return
    assert not any(statuses), output
    first, second = re.findall(r"trained on (\w+) to (\S+)", output)
    assert first == second, "the ranks' weights differ"
    assert first[0] == ("rankup" if case == "our backend" else backend)
    assert report["cause"] == "healthy", output
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert bool(report["checks"]) == (case == "healthy")
