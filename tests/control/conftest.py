import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from rankup.control.cluster import ClusterError
from rankup.control.rendezvous import assemble
from rankup.job.spec import JobSpec
from tests.support.processes import PATIENCE, eventually, free_port


class Nodes:
    """Nodes on threads of this process, meeting over loopback."""

    def __init__(self):
        self.port = free_port()
        self.said = []
        self._clusters = queue.SimpleQueue()
        self.pool = ThreadPoolExecutor(80)

    def start(self, node_rank, nnodes=2, fix=True, **spec):
        spec = {"master_port": self.port, "join_timeout": 60, **spec}
        return self.pool.submit(self._assemble, JobSpec(nnodes=nnodes, node_rank=node_rank, **spec), fix)

    def cluster(self, nnodes=2, **spec):
        return [node.result(PATIENCE) for node in [self.start(i, nnodes, **spec) for i in range(nnodes)]]

    def failure(self, node):
        with pytest.raises(ClusterError) as raised:
            node.result(PATIENCE)
        return raised.value.finding

    def wait_until_said(self, text):
        eventually(lambda: any(text in line for line in self.said), text)

    def hear(self, cluster, topic):
        """A queue of the senders and messages that reach `cluster`'s node."""
        heard = queue.SimpleQueue()
        cluster._loop.call(lambda: cluster.plane.listen(topic, lambda *news: heard.put(news)))
        return heard

    def _assemble(self, spec, fix):
        cluster = assemble(spec, self.said.append, fix)
        self._clusters.put(cluster)
        return cluster

    def close(self):
        while not self._clusters.empty():
            self.pool.submit(self._clusters.get().close)
        self.pool.shutdown()


@pytest.fixture
def nodes():
    made = Nodes()
    yield made
    made.close()
