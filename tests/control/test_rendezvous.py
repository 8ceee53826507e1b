import os
import socket
from datetime import timedelta

import pytest

import rankup
from rankup.control import framing
from rankup.control.client import spare_ports
from tests.support.processes import PATIENCE, eventually


def dial(port):
    def attempt():
        try:
            return socket.create_connection(("127.0.0.1", port), PATIENCE)
        except ConnectionRefusedError:
            return None

    return eventually(attempt)


def test_nodes_are_ordered_by_node_rank_whatever_the_order_of_arrival(nodes):
    started = {rank: nodes.start(rank, 3, nproc=nproc) for rank, nproc in [(2, 1), (1, 4), (0, 2)]}
    for rank, node in started.items():
        cluster = node.result(PATIENCE)
        assert cluster.index == rank
        assert [list(each.ranks) for each in cluster.nodes] == [[0, 1], [2, 3, 4, 5], [6]]


def test_without_node_ranks_one_of_the_nodes_at_the_master_address_is_node_0(nodes):
    started = [nodes.start(None, 4) for _ in range(4)]
    assert sorted(node.result(PATIENCE).index for node in started) == [0, 1, 2, 3]


def test_a_missing_node_is_named_while_waiting_and_at_the_end_on_every_node(nodes):
    started = [nodes.start(rank, 4, nproc=2, join_timeout=5) for rank in (0, 1, 3)]
    for node in started:
        finding = nodes.failure(node)
        assert (finding.cause, finding.ranks) == ("rank-missing", (4, 5))
    assert any("waiting for node 2 of 4" in line for line in nodes.said)


@pytest.mark.parametrize(("ranks", "twice"), [((0, 1, 1), 1), ((0, 0), 0), ((0, 0, 2), 0)])
def test_a_node_rank_used_twice_fails_every_node(nodes, ranks, twice):
    for node in [nodes.start(rank, len(ranks)) for rank in ranks]:
        finding = nodes.failure(node)
        assert (finding.cause, finding.ranks) == ("rank-missing", (twice,))
        assert f"both have --node-rank {twice}" in finding.summary


def test_nodes_that_disagree_on_the_size_fail(nodes):
    for node in [nodes.start(0, 2), nodes.start(1, 3, join_timeout=3)]:
        assert "--nnodes 2" in nodes.failure(node).summary
        assert "--nnodes 3" in nodes.failure(node).summary


def test_one_node_too_many_is_turned_away_and_the_others_go_on(nodes):
    node_0, member = nodes.cluster()
    assert "both have --node-rank 1" in nodes.failure(nodes.start(1)).summary
    node_0.broadcast("still here", PATIENCE)
    assert member.broadcast(None, PATIENCE) == "still here"


def test_an_elastic_job_starts_at_its_minimum(nodes):
    early = [nodes.start(None, 2, extra_nodes=1) for _ in range(2)]
    assert [node.result(PATIENCE).size for node in early] == [2, 2]


def test_two_jobs_on_one_port_stay_apart(nodes):
    first_job = nodes.start(0, job_id="first")
    dial(nodes.port).close()
    second = nodes.cluster(job_id="second")
    assert second[1].address[1] in spare_ports(nodes.port)
    assert second[1].findings[0].cause == "port-in-use"
    assert nodes.start(1, job_id="first").result(PATIENCE).address[1] == nodes.port
    assert not first_job.result(PATIENCE).findings


def test_nodes_may_run_different_scripts(nodes):
    started = [nodes.start(0, script="server.py"), nodes.start(1, script="worker.py")]
    assert [node.result(PATIENCE).index for node in started] == [0, 1]


@pytest.mark.parametrize("nnodes", [1, 2])
def test_a_taken_port_is_left_and_its_owner_named(nodes, nnodes):
    with socket.create_server(("", nodes.port)):
        for cluster in nodes.cluster(nnodes):
            (finding,) = cluster.findings
            assert f"pid {os.getpid()}" in finding.summary
            assert finding.remedies[0].applied
            assert finding.remedies[0].env == {"MASTER_PORT": str(cluster.address[1])}


def test_without_fix_a_taken_port_fails_every_node(nodes):
    with socket.create_server(("", nodes.port)):
        for node in [nodes.start(rank, fix=False) for rank in (0, 1)]:
            assert nodes.failure(node).cause == "port-in-use"


def test_a_node_0_that_never_listens_is_named(nodes):
    finding = nodes.failure(nodes.start(1, join_timeout=0.2))
    assert (finding.cause, finding.ranks) == ("master-unreachable", (0,))
    assert f"127.0.0.1:{nodes.port} is not listening" in finding.summary


def test_a_node_0_started_with_torchrun_is_named_and_its_store_is_unharmed(nodes, capfd):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", nodes.port, is_master=True, timeout=timedelta(seconds=PATIENCE))
    capfd.readouterr()
    assert "plain torchrun" in nodes.failure(nodes.start(1, join_timeout=0.2)).summary
    assert store.add("alive", 1) == 1
    assert "invalid" not in capfd.readouterr().err.lower()


def test_garbage_scans_and_silent_callers_do_not_disturb_the_rendezvous(nodes):
    node_0 = nodes.start(0)
    dial(nodes.port).close()
    silent = [dial(nodes.port) for _ in range(20)]
    frames = [b"\xff" * 64, framing.pack({"kind": "greeting", "body": [1]}), b"\0\0\x0f\0" + b"[" * 3840]
    openings = (framing.CONTROL_OPENING, framing.RELAY_OPENING)
    for garbage in [b"GET / HTTP/1.1\r\n\r\n", *(start + rest for start in openings for rest in frames)]:
        with dial(nodes.port) as stranger:
            stranger.sendall(garbage)
            while stranger.recv(4096):
                pass
    assert nodes.start(1).result(PATIENCE).size == node_0.result(PATIENCE).size == 2
    for caller in silent:
        caller.close()


def test_many_nodes(nodes):
    assert [cluster.index for cluster in nodes.cluster(48)] == list(range(48))


def test_a_release_that_speaks_another_protocol_is_named(nodes):
    node_0 = nodes.start(0, join_timeout=5)
    with dial(nodes.port) as caller:
        greeting = {"protocol": 99, "release": "7.1.0"}
        caller.sendall(framing.CONTROL_OPENING + framing.pack({"kind": "greeting", "body": greeting}))
        nodes.wait_until_said(f"7.1.0 with protocol 99, where this node has {rankup.__version__}")
    assert nodes.failure(node_0).cause == "rank-missing"
