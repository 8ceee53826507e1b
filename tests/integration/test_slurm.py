"""A real Slurm, on test hosts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.outcomes import JOBS, assert_outcome, every_case, fault, options
from tests.support.needs import need_program
from tests.support.processes import RANKUP, eventually

pytestmark = pytest.mark.integration
CONFIG = """\
ClusterName=test
SlurmctldHost=node0
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
ReturnToService=2
AuthInfo=cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
NodeName={nodes} CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""
RECOVER_SBATCH = Path(__file__).parents[2] / "examples/recover.sbatch"
# A rank that fails wherever it runs on node1, and elsewhere ends once its peer has come.
FAILS_ON_NODE1 = (
    '[ "$(hostname)" = node1 ] && {}; touch "$(hostname).up"; until [ -e node2.up ]; do sleep 0.05; done'
)
# srun returns 137 for a task that was killed, whatever the others return.
CRASH, KILL_RANKUP = "kill -SEGV $$", "kill -KILL $SLURM_TASK_PID"


def ask(host, *argv):
    return subprocess.run(host.command(*argv), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def make_cluster(make_hosts, start, tmp_path_factory, monkeypatch):
    """`make_cluster(3)` gives the first of three nodes."""
    need_program("slurmctld", "slurmd", "srun")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    def make(count):
        hosts, directory = make_hosts(count), tmp_path_factory.mktemp("slurm")
        nodes = ",".join(host.name for host in hosts)
        (directory / "slurm.conf").write_text(CONFIG.format(directory=directory, nodes=nodes))
        # No cgroup is used, and naming a plugin keeps slurmd from looking for one.
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        start("slurmctld", "-D", host=hosts[0])
        for host in hosts:
            start("slurmd", "-D", "-N", host.name, host=host)
        eventually(lambda: ask(hosts[0], "sinfo", "--noheader", "--format=%t") == "idle", "idle nodes", 60)
        return hosts[0]

    return make


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(1)


@every_case
def test_a_task_for_each_rank(cluster, runs, case):
    node = runs.node(
        *options(case), JOBS / "plain.py", under=("srun", "-n", 2), host=cluster, env=fault(case)
    )
    assert_outcome(case, runs, node)


def test_a_task_for_each_node(cluster, runs):
    node = runs.node("--nproc-per-node=2", JOBS / "plain.py", under=("srun", "-N", 1), host=cluster)
    assert_outcome("healthy", runs, node)


def test_rankup_around_srun(cluster, runs):
    launch = ("srun", "-J", "test", "--ntasks", 2, "python", JOBS / "plain.py")
    assert_outcome("fault", runs, runs.node("--no-check", "--", *launch, host=cluster, env=fault("fault")))


def test_check_needs_no_flags(cluster, start):
    check = start("srun", "-n", 2, *RANKUP, "check", "--json", host=cluster)
    assert check.wait() == 0, check.output
    assert json.loads(check.stdout)["facts"]["ranks"] == "2"


def run_the_example(start, cluster, nodes, command, *flags):
    """Returns what Slurm says of the job at its end."""
    job = ("--no-check", "--nnodes=2", "--join-timeout=8", *flags, "--", "sh", "-c", command)
    assert start("sbatch", f"--nodes={nodes}", RECOVER_SBATCH, *job, host=cluster).wait() == 0
    ended = ("squeue", "--noheader", "--states=COMPLETED,FAILED")
    eventually(lambda: ask(cluster, *ended), "the job's end")
    return dict(word.partition("=")[::2] for word in ask(cluster, "scontrol", "show", "job").split())


def test_a_node_beyond_nnodes_replaces_a_task_that_is_killed(make_cluster, start, tmp_path):
    job = run_the_example(start, make_cluster(3), 3, FAILS_ON_NODE1.format(KILL_RANKUP))
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", "0"), (tmp_path / "slurm-1.out").read_text()
    report = json.loads((tmp_path / "rankup-1-0/0.json").read_text())
    assert (report["status"], report["attempts"][-1]["nodes"]) == ("ok", ["node0", "node2"])


@pytest.mark.parametrize("fault", [CRASH, KILL_RANKUP], ids=["crash", "killed"])
def test_the_example_requeues_without_the_node_at_fault(make_cluster, start, tmp_path, fault):
    job = run_the_example(start, make_cluster(3), 2, FAILS_ON_NODE1.format(fault))
    ending = job["JobState"], job["Restarts"], job["ExcNodeList"], job["NodeList"]
    assert ending == ("COMPLETED", "1", "node1", "node[0,2]"), (tmp_path / "slurm-1.out").read_text()


def test_the_example_fails_with_the_jobs_status(make_cluster, start, tmp_path):
    job = run_the_example(start, make_cluster(2), 2, "exit 3", "--max-restarts=1")
    ending = job["JobState"], job["Restarts"], job["ExitCode"]
    assert ending == ("FAILED", "0", "3:0"), (tmp_path / "slurm-1.out").read_text()
