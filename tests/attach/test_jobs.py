"""`rankup attach` on real jobs that were started without rankup."""

import sys
from pathlib import Path

import psutil
import pytest

import rankup
from tests.integration.outcomes import JOBS, need_package
from tests.support.attaching import attach, attach_once_stalled
from tests.support.needs import needs_gloo_recorder
from tests.support.processes import TORCHRUN, eventually, free_port

PHASES = Path(__file__).with_name("jobs") / "phases.py"


def root_cause(report):
    finding = report["findings"][0]
    return finding["cause"], finding["ranks"], finding["summary"]


@needs_gloo_recorder
def test_a_torchrun_job_is_read_in_each_phase_and_finishes_untouched(start, tmp_path):
    phases = ("steady", "pipeline", "backward", "loader", "dumped", "outdated")
    env = {"TORCH_FR_DUMP_TEMP_FILE": "trace_", "TORCH_FR_BUFFER_SIZE": "100"}
    job = start(*TORCHRUN, "--standalone", "--nproc-per-node=2", PHASES, *phases, env=env)
    stalls = {
        "backward": ("Rank 0 waits in the backward pass at phases.py:", "is in `wait_for_file`"),
        "loader": ("Rank 0 waits in all_reduce at", "DataLoader worker", "which is in `wait_for_file`"),
        "dumped": ("Rank 0 waits in all_reduce #1 of group",),
        "outdated": ("is in `wait_for_file`",),
    }
    for phase in phases:
        job.wait_for(f"in {phase}")
        if phase in stalls:
            cause, ranks, summary = root_cause(report := attach_once_stalled(start, job))
            assert (cause, ranks) == ("rank-stalled", [1]), summary
            assert ("Flight Recorder dumps" in report["facts"]) == (phase == "dumped")
            assert all(words in summary for words in stalls[phase]), summary
        else:
            report = attach(start, job)
            assert (report["status"], report["cause"]) == ("ok", "healthy"), report
        (tmp_path / phase).touch()
    assert job.wait() == 0, job.output
    assert job.stdout.count("has finished") == 2
    assert "got signal" not in job.output


def test_the_reports_of_two_hosts_are_explained_together(start, make_hosts, tmp_path):
    hosts = make_hosts(2)
    ranks = [
        start(
            sys.executable,
            PHASES,
            "backward",
            host=host,
            env={"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"},
        )
        for rank, host in enumerate(hosts)
    ]
    ranks[1].wait_for("in backward")
    alone = attach_once_stalled(start, ranks[0], "--report=node0.json", host=hosts[0])
    assert alone["cause"] == "insufficient-evidence"
    assert "rankup explain *.json" in alone["findings"][0]["remedies"][0]["command"]
    attach(start, ranks[1], "--report=node1.json", host=hosts[1])

    finding = rankup.explain(tmp_path / "node0.json", tmp_path / "node1.json").findings[0]
    assert (finding.cause, finding.ranks, finding.hosts) == ("rank-stalled", (1,), ("node1",))
    assert "rank 1 on node1 is in `wait_for_file`" in finding.summary

    (tmp_path / "other.json").write_text((tmp_path / "node1.json").read_text().replace("node1", "node2"))
    with pytest.raises(rankup.UsageError, match="both node1 and node2 have a rank 1"):
        rankup.explain(*(tmp_path / name for name in ("node0.json", "node1.json", "other.json")))

    stopped = psutil.Process(ranks[1].pid)
    stopped.suspend()
    eventually(lambda: stopped.status() == psutil.STATUS_STOPPED)
    assert "is stopped by SIGSTOP" in root_cause(attach(start, ranks[1], host=hosts[1]))[2]
    assert stopped.status() == psutil.STATUS_STOPPED


@pytest.mark.integration
@pytest.mark.parametrize("launcher", ["accelerate", "lightning", "spawn"])
def test_other_launchers(start, launcher):
    port = free_port()
    commands = {
        "accelerate": (
            *("-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"),
            *(f"--main_process_port={port}", JOBS / "with_accelerate.py"),
        ),
        "lightning": (JOBS / "with_lightning.py",),
        "spawn": (JOBS / "with_spawn.py", f"--dist-url=tcp://127.0.0.1:{port}"),
    }
    if launcher != "spawn":
        need_package(launcher)
    job = start(sys.executable, *commands[launcher], env={"FAULT": "sleep"})
    job.wait_for("rank 1 sleeps")
    cause, ranks, summary = root_cause(attach_once_stalled(start, job))
    assert (cause, ranks) == ("rank-stalled", [1]), summary
    assert "is in `commit_fault`" in summary
    assert job.popen.poll() is None
