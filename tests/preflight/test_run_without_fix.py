"""With --no-fix, a fault stops the job on every host before it starts, with the right cause."""

import sys
from pathlib import Path

import pytest

from tests.preflight import faults

TRAIN = Path(__file__).with_name("train.py")


def assert_stopped(processes, reports, cause):
    for process, report in zip(processes, reports, strict=True):
        assert (process.status, process.stdout) == (1, ""), process.output
        assert (report.status, report.cause) == ("failed", cause)
        assert cause in process.stderr
        assert not any(remedy.applied for finding in report.findings for remedy in finding.remedies)


# One fault for each kind of repair. test_run_repairs.py checks the causes of all.
@pytest.mark.parametrize("fault", [faults.only_the_master_port_open, faults.hostname_on_loopback])
def test_the_cause_is_reported_on_every_host(make_hosts, on_hosts, fault):
    count, cause = faults.REPAIRABLE[fault]
    hosts = make_hosts(count)
    assert_stopped(*on_hosts(hosts, "run", "--no-fix", TRAIN, env=fault(hosts)), cause)


def test_a_taken_port_is_reported_on_every_host(make_hosts, on_hosts, start):
    hosts = make_hosts(2)
    start(sys.executable, "-um", "http.server", faults.MASTER_PORT, host=hosts[0]).wait_for("Serving")
    assert_stopped(*on_hosts(hosts, "run", "--no-fix", TRAIN), "port-in-use")
