"""A node loses power, or its link."""

import pytest

from tests.support.processes import eventually

RECOVER = ("--recover", "--no-check")
CUT = "table inet cut { chain in { type filter hook input priority 0; iif eth0 drop; }; }"
PLACE = ("--nnodes=2", "--master-addr=node0")


@pytest.fixture
def hosts(make_hosts):
    return make_hosts(3)


def test_a_spare_passes_the_preflight_and_takes_its_place(hosts, runs, training):
    training.pause_at(12)
    nodes = runs.on_hosts(hosts[:2], "--recover", *training.words)
    spare = runs.node(*PLACE, "--recover", "--spare", *training.words, host=hosts[2])
    spare.wait_for("waiting for a place")
    training.cut_power(nodes[1], hosts[1], 12)
    training.assert_recovers([nodes[0], spare], hosts, ["peer-unreachable"])
    assert "rank 1 of 2 trains from step 10" in spare.stdout
    assert [each["nodes"] for each in runs.report(nodes[0])["attempts"]] == [
        ["node0", "node1"],
        ["node0", "node2"],
    ]


@pytest.mark.slow
def test_a_replacement_comes_later_and_the_lost_node_too(hosts, runs, training):
    training.pause_at(12, 22)
    nodes = runs.on_hosts(hosts[:2], *RECOVER, *training.words)
    training.paused(nodes[1], 12)
    hosts[1].nft(CUT)
    training.go_on(12)
    nodes[0].wait_for("waiting up to 900 s for node1 to come back")
    replacement = runs.node(*PLACE, "--node-rank=1", *RECOVER, *training.words, host=hosts[2])
    training.paused(replacement, 22)
    hosts[1].nft("delete table inet cut")
    assert nodes[1].wait() == 75
    training.go_on(22)
    training.assert_recovers([nodes[0], replacement], hosts, ["peer-unreachable"])


@pytest.mark.slow
def test_an_elastic_job_finishes_on_one_node(hosts, runs, training):
    training.pause_at(12)
    flags = (*RECOVER, "--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=node0")
    nodes = [runs.node(*flags, *training.words, host=host) for host in hosts[:2]]
    eventually(lambda: "rank 1 of 2 trains" in nodes[1].stdout, "both nodes in one attempt")
    training.cut_power(nodes[1], hosts[1], 12)
    assert (nodes[0].wait(), runs.report(nodes[0])["status"]) == (0, "ok"), nodes[0].output
    assert "rank 0 of 1 trains from step 10" in nodes[0].stdout


@pytest.mark.slow
def test_a_lost_node_0_asks_for_a_requeue(hosts, runs, training):
    training.pause_at(12)
    nodes = runs.on_hosts(hosts[:2], *RECOVER, "--join-timeout=15", *training.words)
    training.paused(nodes[1], 12)
    training.cut_power(nodes[0], hosts[0], 12)
    assert (nodes[1].wait(), runs.report(nodes[1])["findings"][0]["hosts"]) == (75, ["node0"])
    assert not hosts[1].processes()
