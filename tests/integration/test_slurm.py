"""A real Slurm of one node, on a test host."""

import json
import subprocess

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
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=node0 CPUs=4
PartitionName=all Nodes=node0 Default=YES State=UP
"""


@pytest.fixture
def cluster(make_hosts, start, tmp_path_factory, monkeypatch):
    need_program("slurmctld", "slurmd", "srun")
    (host,), folder = make_hosts(1), tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    # No cgroup is used, and naming a plugin keeps slurmd from looking for one.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "spool").mkdir()
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    for daemon in ("slurmctld", "slurmd"):
        start(daemon, "-D", host=host)
    state = host.command("sinfo", "--noheader", "--format=%t")
    eventually(
        lambda: subprocess.run(state, capture_output=True).stdout == b"idle\n", "an idle Slurm node", 60
    )
    return host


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
