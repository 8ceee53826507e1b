"""What it means for a running job that another node has fallen out of reach: by itself, nothing.

The judge ends a job when a node has left, since a node leaves only after its ranks. A lost connection proves
no such thing. So the judge hears of it only where it cannot end a healthy job: when the job has failed
anyway, when it is elastic, or when this node's own part is over.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from rankup import records
from rankup.agent import blame, messages
from rankup.agent.messages import Casualty
from rankup.control.cluster import LEFT, Cluster, Message
from rankup.phrases import listing

# From the leader: it judges no more, and each node concludes for itself.
WITHDRAWN = "withdrawn"


class Contact:
    def __init__(self, cluster: Cluster, elastic: bool, say: Callable[[str], None]) -> None:
        self._cluster, self._elastic, self._say = cluster, elastic, say
        # The nodes that need no waiting for, and those that the user was told are out of reach.
        self._done: set[int] = set()
        self._missed: set[int] = set()
        self._casualties: list[Casualty] = []

    @property
    def all_are_done(self) -> bool:
        return self._done.issuperset(self._cluster.peers)

    def translate(self, message: Message) -> list[Message]:
        """What the judge should hear for `message`."""
        sender, kind, body = message
        if kind == WITHDRAWN:
            return self._write_off([sender] if sender == 0 else [])
        if kind in (messages.ENDED, LEFT):
            self._done.add(sender)
        elif kind == messages.RESTARTED:
            self._casualties.clear()
        elif kind == messages.CASUALTY:
            self._casualties.append(casualty := records.decode(Casualty, body))
            hung_up = [node for node in self._waited_for() if self._cluster.has_hung_up(node)]
            # The job fails with nothing but echoes, so the node that hung up was killed with its ranks.
            if hung_up and casualty.fatal and not blame.first_failure(self._casualties):
                self._done.update(hung_up)
                return [*(Message(node, LEFT, None) for node in hung_up), message]
        return [message]

    def review(self, ended_well: bool) -> list[Message]:
        """Call this often. `ended_well` is about this node's own command."""
        cluster = self._cluster
        away = {node for node in self._waited_for() if cluster.is_out_of_reach(node)}
        if ended_well or (self._elastic and cluster.leads):
            return self._write_off(away)
        if lost := away - self._missed:
            self._say(f"lost contact with rankup on {self._names(lost)}. The job goes on.")
        if back := self._missed - away - self._done:
            self._say(f"in contact with rankup on {self._names(back)} again")
        self._missed = away
        return []

    def _waited_for(self) -> list[int]:
        return [node for node in self._cluster.peers if node not in self._done]

    def _write_off(self, nodes: Collection[int]) -> list[Message]:
        """A node that has ended may leave without consequence."""
        self._done.update(nodes)
        return [Message(node, kind, None) for node in nodes for kind in (messages.ENDED, LEFT)]

    def _names(self, nodes: Iterable[int]) -> str:
        return listing(dict.fromkeys(self._cluster.nodes[node].hostname for node in sorted(nodes)))
