import asyncio
import socket
import struct
from datetime import timedelta

import pytest

from rankup.control import framing, port, reconnect, relay
from rankup.control.cluster import ClusterError
from rankup.control.messages import Reconnect, Topic
from rankup.control.port import listen
from rankup.control.trunk import TrunkFrame
from rankup.job.nodes import Contact
from tests.support.processes import PATIENCE, eventually, free_port

NEWS = Topic("news", list[int])


def send(cluster, news):
    cluster._loop.call(lambda: cluster.plane.send(NEWS, news, cluster.plane.links))


def release_port(cluster):
    cluster._loop.call(cluster.plane.release_port)


def test_all_gather_gives_every_node_every_value(nodes):
    clusters = nodes.cluster(3)
    results = nodes.pool.map(lambda cluster: cluster.all_gather({"from": cluster.index}, PATIENCE), clusters)
    assert list(results) == [[{"from": 0}, {"from": 1}, {"from": 2}]] * 3


def test_a_late_node_is_named_to_the_others(nodes):
    node_0, prompt, _ = nodes.cluster(3)
    waiting = nodes.pool.submit(prompt.all_gather, 1, PATIENCE)
    with pytest.raises(ClusterError) as raised:
        node_0.all_gather(0, 2)
    assert raised.value.finding.ranks == (2,)
    assert nodes.failure(waiting) == raised.value.finding


def test_the_control_plane_outlives_its_port(nodes):
    node_0, member = nodes.cluster()
    release_port(node_0)
    with listen(nodes.port):
        send(member, [1])
        assert nodes.hear(node_0, NEWS).get(timeout=PATIENCE) == (1, [1])


def test_a_message_of_the_wrong_shape_is_dropped_and_the_next_arrives(nodes):
    node_0, member = nodes.cluster()
    for news in (["one"], {"a": 1}, None, [2]):
        send(member, news)
    assert nodes.hear(node_0, NEWS).get(timeout=PATIENCE) == (1, [2])


def test_torchs_store_works_through_the_one_port(nodes):
    from torch.distributed import TCPStore

    node_0, member = nodes.cluster()
    private, timeout = free_port(), timedelta(seconds=PATIENCE)
    node_0.route_store(private)
    early_client = nodes.pool.submit(TCPStore, *member.address, timeout=timeout)
    server = TCPStore("127.0.0.1", private, is_master=True, timeout=timeout)
    client = early_client.result(PATIENCE)
    client.set("key", "x" * 1_000_000)
    assert server.get("key") == b"x" * 1_000_000


def call_the_relay(pair):
    link = asyncio.run(asyncio.wait_for(relay.connect(pair), PATIENCE))
    link.settimeout(PATIENCE)
    return link


def test_the_relay_joins_two_callers(nodes, monkeypatch):
    _, member = nodes.cluster()
    monkeypatch.setenv(relay.VARIABLE, member.relay_env()[relay.VARIABLE])
    one, other = nodes.pool.map(call_the_relay, ["0-1"] * 2)
    payload = bytes(range(256)) * 20_000
    with other:
        nodes.pool.submit(lambda: (one.sendall(payload), one.close()))
        assert other.makefile("rb").read() == payload


def test_the_relay_turns_away_a_wrong_key(nodes, monkeypatch):
    nodes.cluster()
    monkeypatch.setenv(relay.VARIABLE, f"guess@127.0.0.1:{nodes.port}")
    with pytest.raises(ConnectionError):
        call_the_relay("0-1")


def cut(cluster, node):
    """Reset the connection under `cluster`, as a firewall that forgets it does."""
    link = cluster.plane.links[node]
    cluster._loop.call(lambda: link.channel and link.channel.writer.transport.abort())


@pytest.mark.parametrize("holds_port", [True, False])
def test_every_message_arrives_once_and_in_order_however_often_the_connection_breaks(nodes, holds_port):
    clusters = nodes.cluster()
    for cluster in () if holds_port else clusters:
        release_port(cluster)
    inboxes = [nodes.hear(cluster, NEWS) for cluster in clusters]
    for batch in range(6):
        for number in range(100):
            for cluster in clusters:
                send(cluster, [batch, number])
            if number == 50:
                cut(clusters[batch % 2], 1 - batch % 2)
        for inbox in inboxes:
            assert [inbox.get(timeout=PATIENCE)[1] for _ in range(100)] == [[batch, n] for n in range(100)]
    assert all(inbox.empty() for inbox in inboxes)


def test_a_gather_outlasts_a_broken_connection(nodes):
    clusters = nodes.cluster()
    cut(clusters[0], 1)
    assert (
        list(nodes.pool.map(lambda cluster: cluster.all_gather(cluster.index, PATIENCE), clusters))
        == [[0, 1]] * 2
    )


def test_a_caller_without_the_jobs_key_cannot_take_a_nodes_place(nodes):
    node_0, member = nodes.cluster()
    request = Reconnect("guess", member.index, 0)
    answer = member._loop.run(reconnect._dial(member.plane.links[0], *member.address, request))
    assert answer is Contact.LEFT
    send(member, [])
    assert nodes.hear(node_0, NEWS).get(timeout=PATIENCE) == (1, [])


def vanish(node_0, member):
    """As if node 0's host had lost power, and come back with nothing on it."""

    def stop():
        node_0.plane.release_port()
        node_0.plane._control_port.release()

    link = member.plane.links[0]
    node_0._loop.call(stop)
    member._loop.call(lambda: (link.drop(), link.become(Contact.SILENT)))
    return link


def test_a_silent_node_0_whose_ports_are_closed_has_hung_up_and_one_that_is_replaced_has_left(nodes):
    link = vanish(*nodes.cluster())
    eventually(lambda: link.contact is Contact.HUNG_UP)
    successor = nodes.start(0)
    eventually(lambda: link.contact is Contact.LEFT)
    assert nodes.start(1).result(PATIENCE).size == successor.result(PATIENCE).size == 2


def test_a_burst_of_ranks_is_served_before_silent_callers(monkeypatch):
    monkeypatch.setattr(port, "_MOST_SILENT_CALLERS", 4)

    async def answers():
        one_port, listener = port.OnePort(None, None), socket.create_server(("127.0.0.1", 0))
        # All wait in the listener's backlog, so they are accepted at once.
        callers = [socket.create_connection(listener.getsockname(), PATIENCE) for _ in range(60)]
        for index, rank in enumerate(ranks := callers[:40]):
            call = framing.pack({"kind": "relay", "body": one_port.relay_key})
            opening = struct.pack("!BIIB", TrunkFrame.OPEN, 0, 1, index // 2)
            rank.sendall(framing.RELAY_OPENING + call + opening)
        await one_port.serve(listener)
        try:
            return [await asyncio.to_thread(caller.recv, 1) for caller in (*ranks, callers[40])]
        finally:
            one_port.release()
            for caller in callers:
                caller.close()

    assert asyncio.run(answers()) == [bytes([TrunkFrame.JOINED])] * 40 + [b""]
