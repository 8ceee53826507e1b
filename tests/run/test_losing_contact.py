"""Whatever becomes of rankup on another node, or of the way there, a healthy job goes on."""

import signal
import sys

import pytest

from tests.support.processes import RANKUP, eventually, free_port
from tests.support.runs import BROKEN_POLICY, FAULTY_JOB

# Runs until its own file appears, and fails if that has anything in it.
WAITS = 'echo ready; until [ -e "go$NODE_RANK" ]; do sleep 0.05; done; echo finished; ! [ -s "go$NODE_RANK" ]'
JOB = ("--no-check", "--stall-after=1", "--", "sh", "-c", WAITS)
RESET = (
    "table inet cut { chain in { type filter hook input priority 0; "
    "iif eth0 tcp flags & rst == 0 reject with tcp reset; }; }"
)


@pytest.fixture
def two_nodes(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *JOB)
    for node in nodes:
        node.wait_for("ready")
    return hosts, nodes


def assert_finishes(runs, node, go):
    go.touch()
    assert (node.wait(), runs.report(node)["status"]) == (0, "ok"), node.output
    assert "finished" in node.stdout


def test_a_reset_connection_is_made_again_and_still_carries_the_root_cause(two_nodes, runs, tmp_path):
    hosts, nodes = two_nodes
    hosts[0].nft(RESET)
    nodes[1].wait_for("lost contact with rankup on node0")
    hosts[0].nft("delete table inet cut")
    nodes[1].wait_for("in contact with rankup on node0 again")
    assert [node.popen.poll() for node in nodes] == [None, None]
    (tmp_path / "go1").write_text("fail")
    assert [node.wait() for node in nodes] == [1, 1]
    assert [runs.report(node)["findings"][0]["hosts"] for node in nodes] == [["node1"]] * 2


@pytest.mark.parametrize("first", [0, 1])
def test_nodes_that_never_meet_again_each_finish(two_nodes, runs, tmp_path, first):
    hosts, nodes = two_nodes
    for host in hosts:
        host.nft(RESET)
    for index in (first, 1 - first):
        assert_finishes(runs, nodes[index], tmp_path / f"go{index}")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_that_does_not_need_a_killed_node_finishes(two_nodes, runs, tmp_path, victim):
    _, nodes = two_nodes
    nodes[victim].popen.kill()
    nodes[1 - victim].wait_for("lost contact")
    assert_finishes(runs, nodes[1 - victim], tmp_path / f"go{1 - victim}")


def test_training_outlasts_a_stopped_rankup(make_hosts, runs, tmp_path):
    flags = ("--no-check", "--stall-after=1")
    nodes = runs.on_hosts(make_hosts(2), *flags, FAULTY_JOB, "sleep")
    nodes[1].wait_for("fault at")
    nodes[0].popen.send_signal(signal.SIGSTOP)
    nodes[1].wait_for("lost contact")
    nodes[0].popen.send_signal(signal.SIGCONT)
    nodes[1].wait_for("in contact")
    (tmp_path / "go").touch()
    assert [(node.wait(), "ends at 20" in node.stdout) for node in nodes] == [(0, True)] * 2


@pytest.mark.parametrize("first", [0, 1])
def test_a_fault_in_the_coordinator_of_node_0_ends_no_node(start, runs, tmp_path, first):
    (tmp_path / "broken.py").write_text(BROKEN_POLICY)
    place = ("--nnodes=2", f"--master-port={free_port()}")
    nodes = [
        start(sys.executable, "broken.py", "run", *place, *JOB),
        runs.node(*place, "--node-rank=1", *JOB),
    ]
    nodes[0].wait_for("monitoring has failed")
    status = start(*RANKUP, "status", nodes[1].pid)
    assert (status.wait(), "Monitoring has failed" in status.stdout) == (0, True), status.output
    (tmp_path / f"go{first}").touch()
    nodes[first].wait_for("finished")
    if first == 1:
        assert nodes[1].wait() == 0
    (tmp_path / f"go{1 - first}").touch()
    assert [(node.wait(), "finished" in node.stdout) for node in nodes] == [(0, True)] * 2


def test_a_signal_in_the_preflight_has_one_cause_on_every_host(make_hosts, runs):
    nodes = runs.on_hosts(make_hosts(2), FAULTY_JOB, "none")
    eventually(lambda: nodes[1].descendants_running("probe.py"))
    nodes[1].popen.terminate()
    assert [runs.report(node)["cause"] for node in nodes] == ["job-killed"] * 2


def test_a_lost_node_is_named_by_the_ranks_that_c10d_gave_it(make_hosts, runs, tmp_path):
    # The node that hosts the store comes last by name, and so gets the last rank.
    hosts = make_hosts(2)
    flags = ("--no-check", "--stall-after=1", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1")
    nodes = [runs.node(*flags, FAULTY_JOB, "sleep", host=host) for host in hosts]
    nodes[1].wait_for("fault at")
    nodes[0].wait_for("no progress")
    nodes[0].popen.kill()
    eventually(lambda: not hosts[0].processes(), "the end of its ranks")
    (tmp_path / "go").touch()
    assert runs.root_cause(nodes[1]) == ("job-killed", [0])


def test_a_node_that_has_finished_does_not_linger_after_anothers_failure(make_hosts, runs, tmp_path):
    # With this much time to shut down, a node that waited it out would miss the test's deadline.
    flags = ("--no-check", "--no-python", "sh", "-c", WAITS.replace("NODE_RANK", "RANK"))
    nodes = runs.on_hosts(make_hosts(2), *flags, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600"})
    (tmp_path / "go1").touch()
    nodes[1].wait_for("finished")
    eventually(lambda: len(nodes[1].descendants()) == 2, "the end of its rank")
    nodes[0].popen.terminate()
    assert [node.wait() for node in nodes] == [143, 143]
