"""`check` on test hosts with real limits."""

import json
import os
import sys

import pytest

from tests.run.test_hung_files import IMPATIENT
from tests.support.needs import need, need_program
from tests.support.weaknesses import full_disk, hung_mount, shape


def named(report):
    return [(each.cause, *each.hosts) for each in report.warnings]


@pytest.mark.slow
def test_a_node_that_receives_slowly_is_named_with_its_figures_and_given_to_slurm(make_hosts, on_hosts):
    need_program("tc")
    hosts = make_hosts(4)
    for host in hosts:
        shape(host, "eth0", 400, {hosts[2].address: 80})
    (first, *_), (report, *_) = on_hosts(hosts, "check", env={"SLURM_JOB_ID": "1"})
    assert (first.status, named(report), report.exclude) == (0, [("slow-node", "node2")], ("node2",))
    slow = [each for each in report.speeds if each.slow]
    assert len(slow) >= 2
    assert all("node2" in each.hosts and each.share < 0.7 for each in slow)
    assert "% of its peers'" in first.stdout
    assert first.stdout.endswith("give Slurm: --exclude=node2\n")


def test_a_full_disk_is_named_by_check_and_stops_no_job(make_hosts, on_hosts, tmp_path):
    hosts = make_hosts(2)
    (path := tmp_path / "scratch").mkdir()
    with full_disk(hosts[1], path, of_inodes=True):
        _, (checked, _) = on_hosts(hosts, "check", "--no-torch", "--path", path / "new")
        _, (ran, _) = on_hosts(hosts, "run", "--", "true", env={"SCRATCH": str(path)})
    assert (checked.status, named(checked)) == ("ok", [("disk-full", "node1")])
    # A job does not wait for the answer, which on a busy machine may come too late.
    is_unread = any(each.name == "file systems" and each.outcome == "not checked" for each in ran.checks)
    assert (ran.status, ran.speeds) == ("ok", ())
    assert is_unread or named(ran) == [("disk-full", "node1")]


@pytest.mark.slow
def test_a_disk_that_has_filled_up_is_evidence_for_a_failure(make_hosts, on_hosts, tmp_path):
    hosts = make_hosts(2)
    (path := tmp_path / "scratch").mkdir()
    hosts[1].sh(f"mount -t tmpfs -o size=1m disk {path}")
    script = f"[ $(hostname) = node0 ] && exec sleep 600; cat /dev/zero > {path}/log 2>/dev/null"
    _, (report, _) = on_hosts(hosts, "run", "--", "sh", "-c", script, env={"SCRATCH": str(path)})
    assert (report.status, report.cause) == ("failed", "insufficient-evidence")
    last = report.findings[0].evidence[-1]
    assert (last.source, last.text) == ("node1", f"since the start: {path} has only 0 B free of 1 MiB")


@pytest.mark.slow
def test_a_hung_mount_costs_only_its_own_check(make_hosts, start, tmp_path):
    need(os.path.exists("/dev/fuse"), "a hung mount needs /dev/fuse")
    (host,) = make_hosts(1)
    (path := tmp_path / "mount").mkdir()
    env = {"HOME": f"{path}/home", "TMPDIR": f"{path}/tmp"}
    with hung_mount(host, path):
        flags = ("--json", "--report", path / "report.md")
        check = start(sys.executable, "-c", IMPATIENT, "check", *flags, host=host, env=env)
        assert check.wait() == 2, check.output
    report = json.loads(check.stdout)
    (warning,) = report["warnings"]
    assert warning["cause"] == "storage-stalled"
    assert f"no answer from {path}/tmp, {path}/home and {path} in 3 s" in warning["summary"]
    assert {each["outcome"] for each in report["checks"] if each["name"] != "file systems"} == {"ok"}
    assert report["speeds"]
    assert "its file system does not answer" in check.stderr


def test_fewer_cpus_than_ranks_is_a_warning(start):
    need(len(os.sched_getaffinity(0)) > 1, "it needs two CPUs")
    pinned = ("taskset", "-c", min(os.sched_getaffinity(0)), sys.executable, "-m", "rankup")
    check = start(*pinned, "check", "--no-torch", "--json")
    assert check.wait() == 0, check.output
    assert [each["cause"] for each in json.loads(check.stdout)["warnings"]] == ["cpu-limited"]
