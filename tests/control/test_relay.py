"""Many ranks' streams over one connection for each node."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rankup.control import relay, trunk
from rankup.control.port import OnePort
from tests.support.processes import PATIENCE, eventually


class TwoNodes:
    def __init__(self, monkeypatch):
        self.port, listener = OnePort(None, None), socket.create_server(("127.0.0.1", 0))
        self.address, self.loop = listener.getsockname(), asyncio.new_event_loop()
        self.loop.run_until_complete(self.port.serve(listener))
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self._monkeypatch, self._variables = monkeypatch, []
        for _ in range(2):
            relay._gateway.cache_clear()
            self._variables.append(relay.environment(self.port.relay_key, self.address)[relay.VARIABLE])
        self.sockets = []

    def pair(self, name):
        async def call(variable):
            self._monkeypatch.setenv(relay.VARIABLE, variable)
            return await relay.connect(name)

        async def both():
            return await asyncio.wait_for(asyncio.gather(*map(call, self._variables)), PATIENCE)

        ends = asyncio.run(both())
        for end in ends:
            end.settimeout(PATIENCE)
        self.sockets += ends
        return ends

    def trunks(self):
        return [each for each in psutil.Process().net_connections("tcp") if each.raddr == self.address]


@pytest.fixture
def nodes(monkeypatch):
    nodes = TwoNodes(monkeypatch)
    yield nodes
    for end in nodes.sockets:
        end.close()
    nodes.loop.call_soon_threadsafe(nodes.port.release)


def test_a_hundred_pairs_take_one_connection_for_each_node(nodes):
    pairs = [nodes.pair(str(number)) for number in range(100)]
    for number, (one, _) in enumerate(pairs):
        one.sendall(bytes([number]))
    assert [other.recv(2) for _, other in pairs] == [bytes([number]) for number in range(100)]
    assert len(nodes.trunks()) == 2


def test_a_rank_that_reads_nothing_holds_up_no_other_and_gets_all_after_the_senders_end(nodes):
    (sender, idle), (one, other) = nodes.pair("stuck"), nodes.pair("free")
    payload = bytes(range(251)) * (trunk.WINDOW // 10)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(lambda: (sender.sendall(payload), sender.close()))
        idle.sendall(b"never read")
        pool.submit(one.sendall, payload)
        assert other.makefile("rb").read(len(payload)) == payload
        assert not stuck.done()
        assert idle.makefile("rb").read() == payload


def test_a_broken_trunk_ends_its_streams_and_is_dialled_again(nodes):
    one, other = nodes.pair("first")
    victim = next(iter(nodes.port._switch._peers)).trunk
    nodes.loop.call_soon_threadsafe(victim.writer.transport.abort)
    assert (one.recv(1), other.recv(1)) == (b"", b"")
    one, other = nodes.pair("first")
    one.sendall(b"!")
    assert other.recv(1) == b"!"


def test_a_caller_that_gave_up_is_not_paired(nodes, monkeypatch):
    async def give_up():
        waiting = asyncio.create_task(relay.connect("pair"))
        await asyncio.to_thread(eventually, lambda: nodes.port._switch._unpaired)
        waiting.cancel()

    # This one finds no gateway on its host, and becomes its own.
    monkeypatch.setenv(relay.VARIABLE, f"{nodes.port.relay_key}@127.0.0.1:{nodes.address[1]}@elsewhere")
    asyncio.run(give_up())
    eventually(lambda: not nodes.port._switch._unpaired)
    one, other = nodes.pair("pair")
    one.sendall(b"!")
    assert other.recv(1) == b"!"
