"""An unmodified Gloo script trains under `rankup run` in spite of each fault."""

import sys
from pathlib import Path

import pytest

from tests.preflight import faults
from tests.support.needs import needs_torch

TRAIN = Path(__file__).with_name("train.py")


def assert_repaired(processes, reports, cause, backend):
    for process, report in zip(processes, reports, strict=True):
        assert process.status == 0, process.output
        assert f"trained on {backend} and {backend}" in process.stdout
        assert (report.status, report.cause) == ("repaired", cause)
        assert (report.findings[0].remedies[0].verified, report.findings[0].remedies[0].applied) == (
            True,
            True,
        )
        assert "repaired" in process.stderr


@pytest.mark.parametrize("fault", faults.REPAIRABLE)
def test_the_job_is_repaired(make_hosts, on_hosts, fault):
    count, cause = faults.REPAIRABLE[fault]
    hosts = make_hosts(count)
    env = fault(hosts)
    processes, reports = on_hosts(hosts, "run", TRAIN, env=env)
    assert_repaired(processes, reports, cause, "rankup" if cause == "peer-unreachable" else "gloo")
    for process in processes if env else ():
        assert f"overrides your GLOO_SOCKET_IFNAME={env['GLOO_SOCKET_IFNAME']}" in process.stderr


def test_the_job_moves_off_a_taken_port(make_hosts, on_hosts, start):
    hosts = make_hosts(2)
    start(sys.executable, "-um", "http.server", faults.MASTER_PORT, host=hosts[0]).wait_for("Serving")
    assert_repaired(*on_hosts(hosts, "run", TRAIN), "port-in-use", "gloo")


def test_a_firewall_that_closes_after_a_healthy_run_is_not_hidden_by_the_cache(make_hosts, on_hosts):
    hosts = make_hosts(2)
    _, (healthy, _) = on_hosts(hosts, "run", "--no-python", "true")
    assert healthy.status == "ok"
    faults.only_the_master_port_open(hosts)
    _, (closed, _) = on_hosts(hosts, "run", "--no-python", "true")
    assert (closed.status, closed.cause) == ("repaired", "peer-unreachable")


def test_a_tiny_shm_and_a_low_ulimit_n_are_reported_before_the_job_starts(make_hosts, on_hosts):
    hosts = make_hosts(1)
    hosts[0].sh("mount -t tmpfs -o size=1m shm /dev/shm")
    job = ("--no-python", "sh", "-c", "echo the job may open $(ulimit -n) files >&2")
    (process,), (report,) = on_hosts(hosts, "run", *job, prefix=("prlimit", "--nofile=64:4096"))
    assert process.status == 0, process.output
    before, _ = process.stderr.split("the job may open 4096 files")
    assert "/dev/shm has only 1 MiB" in before
    assert "may open only 64 files" in before
    assert {warning.cause for warning in report.warnings} == {"shm-exhausted", "fd-limit"}


@needs_torch((2, 6), "this torch gets by with 16 descriptors")
def test_a_ulimit_n_that_stops_torch_is_repaired(make_hosts, on_hosts):
    limit = ("prlimit", "--nofile=16:4096")
    assert_repaired(
        *on_hosts(make_hosts(1), "run", "--nproc-per-node", 2, TRAIN, prefix=limit), "fd-limit", "gloo"
    )


def test_a_warning_that_comes_true_becomes_the_summarys_evidence(make_hosts, on_hosts):
    job = ("--", "sh", "-c", "echo 'OSError: [Errno 24] Too many open files' >&2; exit 1")
    _, (report,) = on_hosts(make_hosts(1), "run", *job, prefix=("prlimit", "--nofile=128:128"))
    assert (report.cause, report.warnings) == ("fd-limit", ())
    assert "may open only 128 files" in report.findings[0].evidence[-1].text
