"""A kill is put down to memory only if the job's own cgroup has just had one."""

import pytest

from rankup.agent import oom_kills
from rankup.diagnose.live import root_cause
from rankup.job.failures import ProcessFailure
from rankup.job.state import JobState

HOST = "proc/vmstat"
V1, V2 = "sys/fs/cgroup/memory/job/memory.oom_control", "sys/fs/cgroup/job/memory.events"


def count(root, name, kills):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(f"oom_kill_disable 0\noom 9\noom_kill {kills}\n")


def counter_of(root, cgroups):
    for name in (HOST, V1, V2, "proc/self/cgroup"):
        count(root, name, 3)
    (root / "proc/self/cgroup").write_text(cgroups)
    return oom_kills.OomKills(root)


@pytest.mark.parametrize(
    ("cgroups", "counted"), [("0::/job\n", V2), ("4:memory:/job\n0::/\n", V1), ("0::/\n", HOST)]
)
def test_only_the_closest_counter_is_read(tmp_path, cgroups, counted):
    kills = counter_of(tmp_path, cgroups)
    for name in {HOST, V1, V2} - {counted}:
        count(tmp_path, name, 4)
    assert not kills.have_just_risen()
    count(tmp_path, counted, 4)
    assert (kills.have_just_risen(), kills.are_the_jobs) == (True, counted != HOST)


def test_an_old_kill_does_not_count(tmp_path, monkeypatch):
    kills = counter_of(tmp_path, "0::/job\n")
    count(tmp_path, V2, 4)
    kills.read()
    monkeypatch.setattr(oom_kills, "_DYING_TIME", 0.0)
    assert not kills.have_just_risen()


def test_the_hosts_counter_alone_makes_it_possible():
    failure = ProcessFailure("exited", "node0", 0, -9, maybe_out_of_memory=True)
    finding, _ = root_cause([failure], JobState(), None, ())
    assert (finding.cause, finding.confidence, finding.ranks) == ("host-oom", "possible", (0,))
