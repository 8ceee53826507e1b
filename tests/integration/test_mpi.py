from pathlib import Path

import pytest

from tests.integration.outcomes import JOBS, assert_outcome, every_case, fault, need_package, options
from tests.support.mpi import reaching
from tests.support.needs import need, need_program

pytestmark = pytest.mark.integration
MPIRUN = ("mpirun", "-n", 2)
# Chainer needs an old numpy, so it has an environment of its own.
CHAINER_PYTHON = Path(__file__).parents[2] / ".cache/chainer/bin/python"


@pytest.fixture
def host(make_hosts):
    need_program("mpirun")
    need_package("mpi4py")
    return make_hosts(1)[0]


@every_case
def test_a_torch_script_under_mpirun(host, runs, case):
    node = runs.node(*options(case), "--", *MPIRUN, "python", JOBS / "plain.py", host=host, env=fault(case))
    assert_outcome(case, runs, node)


@pytest.mark.parametrize("case", ["healthy", "fault"])
def test_mpirun_across_hosts(make_hosts, runs, tmp_path, case):
    need_program("mpirun")
    hosts = make_hosts(2)
    launch = (*MPIRUN, "-H", "node0,node1", *reaching(hosts[1], tmp_path), "python", JOBS / "plain.py")
    node = runs.node(*options(case), "--", *launch, host=hosts[0], env=fault(case))
    assert_outcome(case, runs, node)
    assert [rank["host"] for rank in runs.report(node)["ranks"]] == ["node0", "node1"]


@pytest.mark.parametrize("case", ["healthy", "fault"])
@pytest.mark.parametrize("inside", [False, True], ids=["around mpirun", "under mpirun"])
def test_mpi4py(host, runs, case, inside):
    words = [JOBS / "with_mpi4py.py"] if inside else ["--", *MPIRUN, "python", JOBS / "with_mpi4py.py"]
    node = runs.node(*options(case), *words, under=MPIRUN * inside, host=host, env=fault(case))
    assert_outcome(case, runs, node, backend="mpi")


def test_a_frozen_mpi_job_shows_where_each_rank_stands(host, runs):
    words = ("--no-check", "--kill-after=10", "--", *MPIRUN, "python", JOBS / "with_mpi4py.py")
    node = runs.node(*words, host=host, env={"FAULT": "sleep"})
    assert runs.root_cause(node) == ("rank-stalled", [1])
    assert "Rank 0 waits in allreduce at with_mpi4py.py:" in node.stderr
    assert "rank 1 on node0 is in `commit_fault`, faults.py:" in node.stderr


@pytest.mark.parametrize("case", ["healthy", "fault"])
def test_chainermn_in_an_environment_without_rankup(host, runs, case):
    need(CHAINER_PYTHON.exists(), "`make integration` installs Chainer")
    launch = ("mpiexec", "-n", 2, CHAINER_PYTHON, JOBS / "with_chainermn.py")
    node = runs.node(*options(case), "--", *launch, host=host, env=fault(case))
    assert_outcome(case, runs, node, backend="mpi")
