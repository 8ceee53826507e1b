"""Gathers and broadcasts among some of a job's nodes, for code that blocks: the preflight and the sweeps."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from rankup import records
from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control.loop import Loop
from rankup.control.messages import CLUSTER, Abort, Share
from rankup.control.plane import ControlPlane
from rankup.job.nodes import NODE_0, Contact
from rankup.job.spec import Node
from rankup.phrases import listing
from rankup.report import Finding

_RECONNECT_TIME = 3.0


class ClusterError(Exception):
    """The nodes cannot go on together. Every node that can be told gets the same finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding


class Cluster:
    """Every node must call `gather`, `broadcast` and `all_gather` in the same order.

    Values are JSON data or dataclasses, and arrive as JSON data from another machine:
    read them with `records.decode`. Only threads other than the loop's may call its methods.
    """

    def __init__(self, loop: Loop, plane: ControlPlane, members: dict[int, Node], epoch: int = 0) -> None:
        """Make it on the loop's thread. `members` is by id, and `epoch` tells it from earlier clusters."""
        self.plane, self.nodes = plane, list(members.values())
        self.address, self.findings = plane.address, plane.findings
        self._loop, self._ids, self.epoch = loop, list(members), epoch
        self.index = self._ids.index(plane.here)
        # Why another node has given up, if one has.
        self._failure: Finding | None = None
        self._values: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()

    @property
    def size(self) -> int:
        return len(self.nodes)

    @property
    def is_node_0(self) -> bool:
        return self.index == 0

    def hear(self, node: int, message: Share | Abort) -> None:
        """On the loop's thread, for each message of the topic `CLUSTER`."""
        if message.epoch == self.epoch:
            with self._changed:
                if isinstance(message, Share):
                    self._values[node].append(message.value)
                else:
                    self._failure = self._failure or message.finding
                self._changed.notify_all()

    def gather(self, value: Any, timeout: float) -> list[Any] | None:
        """Every node's value, on node 0; None elsewhere."""
        if not self.is_node_0:
            self.send(value, to=[0])
            return None
        return [records.encode(value), *self._take(range(1, self.size), timeout)]

    def broadcast(self, value: Any, timeout: float) -> Any:
        """Node 0's value, on every node."""
        if not self.is_node_0:
            # Node 0 may spend the same timeout on a gather first, and knows better who is late.
            return self._take([0], timeout + 5)[0]
        self.send(value, to=range(1, self.size))
        return records.encode(value)

    def all_gather(self, value: Any, timeout: float) -> list[Any]:
        return records.decode(list[Any], self.broadcast(self.gather(value, timeout), timeout))

    def send(self, value: Any, to: Iterable[int]) -> None:
        """From node 0, the nodes `to` receive this as they do a broadcast."""
        self._send(Share(self.epoch, value), [self._ids[index] for index in to])

    def abort(self, finding: Finding) -> ClusterError:
        """Make every node's gathers and broadcasts fail with `finding`. Returns the error to raise here."""
        self._send(Abort(self.epoch, finding), self._ids)
        return ClusterError(finding)

    def blame(self, cause: str, nodes: Sequence[int], what_happened: str) -> Finding:
        """A finding whose summary is the names of `nodes` and then `what_happened`."""
        hosts = tuple(dict.fromkeys(self.nodes[node].hostname for node in nodes))
        ranks = tuple(rank for node in nodes for rank in self.nodes[node].ranks)
        summary = f"{listing(hosts)} {what_happened}"
        # rankup is what has lost them, so to start the job with it would cure nothing.
        remedies = advise(cause, Facts(under_rankup=True))
        return Finding(cause, "certain", summary, ranks, hosts, remedies=remedies)

    def route_store(self, port: int) -> None:
        self._loop.call(lambda: self.plane.route_store(port))

    def relay_env(self) -> dict[str, str]:
        return self.plane.relay_env()

    def close(self) -> None:
        """End the control plane too, and its loop."""
        self._loop.run(self.plane.close())
        self._loop.close()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, message: Share | Abort, ids: Sequence[int]) -> None:
        self._loop.call(lambda: self.plane.send(CLUSTER, message, ids))

    def _is_gone(self, index: int) -> bool:
        """Before the job starts, a node that hangs up and does not come back is not waited for."""
        link = self.plane.links[self._ids[index] if self.is_node_0 else NODE_0]
        return link.contact is Contact.LEFT or (
            link.contact is Contact.HUNG_UP and link.unheard_for > _RECONNECT_TIME
        )

    def _take(self, senders: Sequence[int], timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        with self._changed:
            while late := [sender for sender in senders if not self._values[self._ids[sender]]]:
                gone = list(filter(self._is_gone, late))
                if self._failure or gone or time.monotonic() > deadline:
                    break
                self._changed.wait(0.2)
            else:
                return [self._values[self._ids[sender]].popleft() for sender in senders]
        if gone:
            raise self.abort(
                self._failure or self.blame(CauseId.PEER_EXITED, gone, "left before the job started.")
            )
        raise self.abort(
            self._failure or self.blame(CauseId.PEER_UNREACHABLE, late, f"gave no answer in {timeout:.0f} s.")
        )
