import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankup.wire.layout import Layout
from rankup.wire.rollcall import assemble
from rankup.wire.team import TeamError
from tests.support.processes import PATIENCE, eventually, free_port


class Nodes:
    """Nodes on threads of this process, meeting over loopback."""

    def __init__(self):
        self.port = free_port()
        self.said = []
        self._teams = queue.SimpleQueue()
        self.pool = ThreadPoolExecutor(80)

    def start(self, node_rank, nnodes=2, fix=True, **layout):
        layout = {"master_port": self.port, "join_timeout": 60, **layout}
        return self.pool.submit(self._assemble, Layout(nnodes=nnodes, node_rank=node_rank, **layout), fix)

    def team(self, nnodes=2, **layout):
        return [node.result(PATIENCE) for node in [self.start(i, nnodes, **layout) for i in range(nnodes)]]

    def failure(self, node):
        with pytest.raises(TeamError) as raised:
            node.result(PATIENCE)
        return raised.value.finding

    def wait_until_said(self, text):
        eventually(lambda: any(text in line for line in self.said), text)

    def _assemble(self, layout, fix):
        team = assemble(layout, self.said.append, fix)
        self._teams.put(team)
        return team

    def close(self):
        while not self._teams.empty():
            self.pool.submit(self._teams.get().close)
        self.pool.shutdown()


@pytest.fixture
def nodes():
    made = Nodes()
    yield made
    made.close()
