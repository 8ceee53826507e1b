"""Node 0's way to have every node, itself included, handle a request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from rankup import records
from rankup.control.cluster import Cluster
from rankup.preflight.handler import RequestHandler
from rankup.preflight.messages import PreflightReply, PreflightRequest, Step
from rankup.preflight.prober import IMPORT_TIMEOUT
from rankup.progress import OnProgress

T = TypeVar("T")

# Each step has a deadline of its own. This one, above the longest of them, is for a node that has frozen.
REQUEST_TIMEOUT = IMPORT_TIMEOUT + 60


class NotCheckedError(Exception):
    """A check could not be made. The message says why; `node` is the one that could not, if any."""

    def __init__(self, why: str, node: int | None = None) -> None:
        super().__init__(why)
        self.node = node


class PreflightRpc:
    def __init__(self, cluster: Cluster, handler: RequestHandler, progress: OnProgress | None) -> None:
        self._cluster, self._handler, self._progress = cluster, handler, progress
        self._steps_shown = 0

    def ask(self, step: Step, kind: type[T], parts: Sequence[object] = (None,)) -> list[T]:
        """Every node's reply. `parts` has an argument for each node, or one for all."""
        cluster = self._cluster
        if len(parts) == 1:
            cluster.broadcast(PreflightRequest(step, parts[0]), REQUEST_TIMEOUT)
        else:
            # Each node receives this as it does a broadcast, but is spared the others' parts.
            for index in range(1, len(parts)):
                cluster.send(PreflightRequest(step, parts[index]), to=[index])
        request = PreflightRequest(step, records.encode(parts[0]))
        replies = cluster.gather(self._handler.handle(request), REQUEST_TIMEOUT) or []
        values = []
        for index, (node, data) in enumerate(zip(cluster.nodes, replies, strict=False)):
            try:
                reply = records.decode(PreflightReply, data)
                if reply.error:
                    raise NotCheckedError(f"on {node.hostname}, {reply.error}", index)
                values.append(records.decode(kind, reply.value))
            except records.RecordError as error:
                raise NotCheckedError(f"{node.hostname} gave a reply that makes no sense: {error}") from None
        return values

    def tell(self, step: Step, parts: Sequence[object] = (None,)) -> None:
        anything: Any = Any
        self.ask(step, anything, parts)

    def say(self, text: str) -> None:
        """Print a line on every node."""
        self.tell("say", [text])

    def show(self, text: str) -> None:
        """Show what is going on, where node 0 has a terminal."""
        if self._progress:
            self._progress(self._steps_shown, None, text)
        self._steps_shown += 1
