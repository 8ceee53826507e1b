"""The report says how rankup exits, for a batch script whose scheduler hides that."""

import json

import pytest

from tests.support.processes import RANKUP

SECOND_NODE = "--nnodes=2 --node-rank=1 --join-timeout=0.2"


@pytest.mark.parametrize(
    ("flags", "command", "status"),
    [
        ("", "true", 0),
        ("", "exit 3", 3),
        (f"{SECOND_NODE} --master-addr=node0", "true", 1),
        (f"--recover {SECOND_NODE} --master-addr=node0", "true", 75),
        (f"--recover {SECOND_NODE} --master-addr=pending-pod", "true", 75),
    ],
)
def test_the_report_has_the_exit_status(make_hosts, start, tmp_path, flags, command, status):
    argv = ("run", "--no-check", "--report=report.json", *flags.split(), "--", "sh", "-c", command)
    node = start(*RANKUP, *argv, host=make_hosts(1)[0])
    assert node.wait() == status, node.output
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["exit_status"], report["requeue"]) == (status, status == 75)
