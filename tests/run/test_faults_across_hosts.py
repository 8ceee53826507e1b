"""Each fault ends with the same root cause on every host, and leaves no process."""

import pytest

from tests.support.needs import needs_gloo_recorder
from tests.support.processes import TORCHRUN, eventually
from tests.support.runs import FAULTY_JOB

QUICK = ("--no-check", "--stall-after=2")
# Long enough for the slowest start-up on a busy machine not to count as the stall.
ENDS_STALLS = ("--no-check", "--stall-after=2", "--kill-after=15")


def assert_all_say(runs, nodes, hosts, cause, ranks):
    for node in nodes:
        assert runs.root_cause(node) == (cause, ranks), node.output
        assert node.wait() != 0
        assert "rankup run " not in node.stderr
    assert [host.processes() for host in hosts] == [[]] * len(hosts)


def test_a_rank_raises(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *QUICK, "--nproc-per-node=2", FAULTY_JOB, "raise", 3)
    assert_all_say(runs, nodes, hosts, "user-exception", [3])
    for node in nodes:
        assert node.stderr.count("Traceback") == 1
        assert "in misbehave" in node.stderr
        assert "Rank 3 on node1 raised ValueError: bad sample" in node.stderr
        assert "ChildFailedError" not in node.output
        assert "Connection" not in node.output


def test_a_rank_is_killed(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *QUICK, FAULTY_JOB, "kill")
    assert_all_say(runs, nodes, hosts, "job-killed", [1])
    assert [node.wait() for node in nodes] == [137, 137]
    assert not any("Traceback" in node.output for node in nodes)


@pytest.mark.parametrize(
    ("fault", "whereabouts"),
    [
        ("stop", "rank 1 on node1 is stopped"),
        ("sleep", "rank 1 on node1 is in `wait_for_go`, faulty_job.py:"),
    ],
)
@needs_gloo_recorder
def test_a_rank_stalls(make_hosts, runs, fault, whereabouts):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *ENDS_STALLS, FAULTY_JOB, fault)
    assert_all_say(runs, nodes, hosts, "rank-stalled", [1])
    for node in nodes:
        assert "Rank 0 waits in all_reduce #6 at faulty_job.py:" in node.stderr
        assert whereabouts in node.stderr


@needs_gloo_recorder
def test_an_extra_barrier_is_a_deadlock_that_needs_no_kill_after(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *QUICK, FAULTY_JOB, "barrier", 0)
    assert_all_say(runs, nodes, hosts, "collective-mismatch", [0])


def test_a_node_is_missing(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, "--join-timeout=8", FAULTY_JOB, "none", nnodes=3)
    assert_all_say(runs, nodes, hosts, "rank-missing", [2])


@pytest.mark.parametrize("node_ranks", [(0, 1, 1), (0, 0)])
def test_a_node_rank_is_used_twice(make_hosts, runs, node_ranks):
    hosts = make_hosts(len(node_ranks))
    nodes = runs.on_hosts(hosts, FAULTY_JOB, "none", node_ranks=node_ranks)
    assert_all_say(runs, nodes, hosts, "rank-missing", [node_ranks[-1]])


def test_a_link_is_cut(make_hosts, runs):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *ENDS_STALLS, FAULTY_JOB, "none", 0, 10**9)
    nodes[1].wait_for("is training")
    hosts[1].sh("ip link set eth0 down")
    assert_all_say(runs, nodes, hosts, "peer-unreachable", [1])


def test_a_link_that_comes_back_costs_only_a_note(make_hosts, runs, tmp_path):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *QUICK, FAULTY_JOB, "sleep")
    nodes[1].wait_for("fault at")
    hosts[1].nft("table inet cut { chain in { type filter hook input priority 0; iif eth0 drop; }; }")
    (tmp_path / "go").touch()
    nodes[0].wait_for("node1 fell silent")
    hosts[1].nft("delete table inet cut")
    assert [runs.report(node)["status"] for node in nodes] == ["ok", "ok"]


@pytest.mark.parametrize("victim", [0, 1])
def test_rankup_itself_is_killed(make_hosts, runs, victim):
    hosts = make_hosts(2)
    nodes = runs.on_hosts(hosts, *QUICK, FAULTY_JOB, "none", 0, 10**9)
    nodes[victim].wait_for("is training")
    nodes[victim].popen.kill()
    eventually(lambda: not hosts[victim].processes(), "the orphans' end")
    assert_all_say(runs, [nodes[1 - victim]], hosts, "job-killed", [victim])


def test_a_node_was_started_with_plain_torchrun(make_hosts, runs, start):
    hosts = make_hosts(2)
    place = ("--nnodes=2", "--master-addr=node0")
    master = runs.node(*place, FAULTY_JOB, "none", host=hosts[0])
    start(*TORCHRUN, *place, "--node-rank=1", FAULTY_JOB, "none", host=hosts[1])
    assert runs.root_cause(master) == ("launch-config", [1])
    assert f"{hosts[1].address} was started with plain torchrun" in master.stderr
