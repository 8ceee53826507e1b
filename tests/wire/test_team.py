from datetime import timedelta

import pytest

from rankup.wire import relay
from rankup.wire.port import listen
from rankup.wire.team import TeamError
from tests.support.processes import PATIENCE, free_port


def test_all_gather_gives_every_node_every_value(nodes):
    teams = nodes.team(3)
    results = nodes.pool.map(lambda team: team.all_gather({"from": team.index}, PATIENCE), teams)
    assert list(results) == [[{"from": 0}, {"from": 1}, {"from": 2}]] * 3


def test_a_late_node_is_named_to_the_others(nodes):
    leader, prompt, _ = nodes.team(3)
    waiting = nodes.pool.submit(prompt.all_gather, 1, PATIENCE)
    with pytest.raises(TeamError) as raised:
        leader.all_gather(0, 2)
    assert raised.value.finding.ranks == (2,)
    assert nodes.failure(waiting) == raised.value.finding


def test_the_team_outlives_its_port(nodes):
    leader, member = nodes.team()
    leader.release_port()
    with listen(nodes.port):
        member.send("news", [1], to=[0])
        assert leader.inbox.get(timeout=PATIENCE) == (1, "news", [1])


def test_torchs_store_works_through_the_one_port(nodes):
    from torch.distributed import TCPStore

    leader, member = nodes.team()
    private, timeout = free_port(), timedelta(seconds=PATIENCE)
    leader.route_store(private)
    early_client = nodes.pool.submit(TCPStore, *member.address, timeout=timeout)
    server = TCPStore("127.0.0.1", private, is_master=True, timeout=timeout)
    client = early_client.result(PATIENCE)
    client.set("key", "x" * 1_000_000)
    assert server.get("key") == b"x" * 1_000_000


def test_the_relay_joins_two_callers(nodes, monkeypatch):
    _, member = nodes.team()
    monkeypatch.setenv(relay.VARIABLE, member.relay_env()[relay.VARIABLE])
    one, other = nodes.pool.map(lambda _: relay.connect("0-1", PATIENCE), range(2))
    payload = bytes(range(256)) * 20_000
    with other:
        nodes.pool.submit(lambda: (one.sendall(payload), one.close()))
        assert other.makefile("rb").read() == payload


def test_the_relay_turns_away_a_wrong_key(nodes, monkeypatch):
    nodes.team()
    monkeypatch.setenv(relay.VARIABLE, f"guess@127.0.0.1:{nodes.port}")
    with pytest.raises(ConnectionError):
        relay.connect("0-1", PATIENCE)
