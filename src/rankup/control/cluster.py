"""The nodes of a job after the rendezvous: a blocking interface over a star of connections."""

from __future__ import annotations

import asyncio
import hmac
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from rankup import records
from rankup.causes import advise
from rankup.control import reconnect, relay
from rankup.control.channel import Channel, frame
from rankup.control.framing import WireError
from rankup.control.link import HEARTBEAT as HEARTBEAT
from rankup.control.link import Link
from rankup.control.port import OnePort
from rankup.job.spec import Node, join_address
from rankup.report import Finding

T = TypeVar("T")
_RECONNECT_TIME = 3.0
# The kinds of `Message` that the cluster makes itself. A node has left only if it said so: see `link`.
JOINED, LEFT = "joined", "left"


class ClusterError(Exception):
    """The nodes cannot go on together. Every node that can be told gets the same finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding


class Message(NamedTuple):
    sender: int
    kind: str
    body: Any


class Loop:
    """An event loop on a thread of its own, so that connections stay alive whatever the caller does."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # A full descriptor table makes asyncio log and retry; that is not for the job's terminal.
        self._loop.set_exception_handler(lambda *_: None)
        self._thread = threading.Thread(target=self._loop.run_forever, name="rankup-wire", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:
                await asyncio.wait(others, timeout=1)

        self.run(cancel_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Cluster:
    """Node 0 leads. Every node must call `gather`, `broadcast` and `all_gather` in the same order.

    Values are JSON data or dataclasses, and arrive as JSON data from another machine:
    read them with `records.decode`.
    """

    def __init__(
        self,
        loop: Loop,
        index: int,
        nodes: Sequence[Node],
        address: tuple[str, int],
        relay_key: str,
        findings: Sequence[Finding] = (),
        port: OnePort | None = None,
        late: bool = False,
        control_port: OnePort | None = None,
    ) -> None:
        self.index, self.nodes = index, list(nodes)
        # The leader's port, as this node reaches it.
        self.address = address
        # What the rendezvous repaired on its way.
        self.findings = tuple(findings)
        # Whether this node joined an elastic job that was already running.
        self.late = late
        # Everything that is not part of a gather or a broadcast. Callers may add events of their own.
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        # Why another node has given up, if one has.
        self.failure: Finding | None = None
        self._loop, self._port, self._relay_key = loop, port, relay_key
        self._control_port, self._holds_port = control_port, True
        self._links: dict[int, Link] = {}
        self._own_addresses: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._values: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._changed = threading.Condition()

    @property
    def size(self) -> int:
        return len(self.nodes)

    @property
    def leads(self) -> bool:
        return self.index == 0

    @property
    def peers(self) -> list[int]:
        """The nodes that this one talks to: all others on the leader, else the leader alone."""
        return list(self._links)

    def gather(self, value: Any, timeout: float) -> list[Any] | None:
        """Every node's value, on the leader; None elsewhere."""
        if not self.leads:
            self.send("value", value, to=[0])
            return None
        return [records.encode(value), *self._take(range(1, self.size), timeout)]

    def broadcast(self, value: Any, timeout: float) -> Any:
        """The leader's value, on every node."""
        if not self.leads:
            # The leader may spend the same timeout on a gather first, and knows better who is late.
            return self._take([0], timeout + 5)[0]
        self.send("value", value, to=range(1, self.size))
        return records.encode(value)

    def all_gather(self, value: Any, timeout: float) -> list[Any]:
        return records.decode(list[Any], self.broadcast(self.gather(value, timeout), timeout))

    def send(self, kind: str, body: Any = None, to: Iterable[int] | None = None) -> None:
        """Put a message in the inbox of the nodes `to`; by default all, which only the leader can reach."""
        targets = list(range(self.size) if to is None else to)
        if self.index in targets:
            self.inbox.put(Message(self.index, kind, records.encode(body)))
        data = frame(kind, body)

        def write() -> None:
            for target in targets:
                if link := self._links.get(target):
                    link.send(data)

        self._on_loop(write)

    def abort(self, finding: Finding) -> ClusterError:
        """Make every node's gathers and broadcasts fail with `finding`. Returns the error to raise here."""
        self.send("abort", finding, to=self.peers)
        return ClusterError(finding)

    def silence(self, node: int) -> float:
        """Seconds since `node` was last heard; a live one speaks every `HEARTBEAT`."""
        link = self._links.get(node)
        return time.monotonic() - link.heard_at if link else 0.0

    def is_out_of_reach(self, node: int) -> bool:
        """Whether `node` has had no connection for longer than it takes to make a new one."""
        return self._links[node].channel is None and self.silence(node) > _RECONNECT_TIME

    def has_hung_up(self, node: int) -> bool:
        """Whether `node`'s connection was closed, as a killed process's is. A firewall can do that too."""
        return self._links[node].closed_at is not None

    def is_gone(self, node: int) -> bool:
        """Before the job starts, a node that hangs up and does not come back is not waited for."""
        return self._links[node].has_left or (self.has_hung_up(node) and self.is_out_of_reach(node))

    def own_addresses(self) -> set[str]:
        """This node's ends of its connections."""
        return self._own_addresses

    def place(self, node: int, first_rank: int) -> None:
        """Correct `node`'s ranks, where the launcher has dealt them out in another order."""
        self.nodes[node] = replace(self.nodes[node], first_rank=first_rank)

    def route_store(self, port: int) -> None:
        """On the leader: pass torch store connections to the one port on to this local port."""
        if self._port:
            self._port.store_port = port

    def release_port(self) -> None:
        """Leave the master port to torch's store: the leader stops listening, and the others dialling."""
        self._holds_port = False
        if self._port:
            self._on_loop(self._port.release)

    def relay_env(self) -> dict[str, str]:
        """The environment with which our backend relays through the one port."""
        return {relay.VARIABLE: f"{self._relay_key}@{join_address(*self.address)}"} if self._relay_key else {}

    def close(self) -> None:
        async def hang_up() -> None:
            for task in self._tasks:
                task.cancel()
            if self._control_port:
                self._control_port.release()
            links = self._links.values()
            for link in links:
                link.say_goodbye()
            deadline = time.monotonic() + 1
            while any(link.channel for link in links) and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            for link in links:
                link.drop()

        self.release_port()
        self._loop.run(hang_up())
        self._loop.close()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def attach(self, node: int, channel: Channel) -> None:
        """Start talking to `node`. For the rendezvous, on the loop's thread, as are the next two."""
        if not self._tasks:
            self._tasks.append(asyncio.create_task(self._beat()))
        link = self._links[node] = Link(partial(self._deliver, node), partial(self._on_left, node))
        link.attach(channel)
        self._own_addresses = self._own_addresses | {channel.own_address}

    def keep_connected(self, control_port: int) -> None:
        """On a member: reconnect to the leader's `control_port`, or to the master port while it has that."""
        host, master_port = self.address

        def ports() -> list[int]:
            return [master_port, control_port] if self._holds_port else [control_port]

        work = reconnect.keep_connected(self._links[0], host, ports, self._relay_key, self.index)
        self._tasks.append(asyncio.create_task(work))

    def readmit(self, channel: Channel, request: reconnect.Request) -> None:
        """On the leader: take back a node whose connection broke."""
        link = self._links.get(request.node)
        if not (link and request.key.isascii() and hmac.compare_digest(request.key, self._relay_key)):
            raise WireError("a caller is no node of this job")
        reconnect.answer(link, channel, request)

    def present(self) -> int:
        return 1 + sum(not (self.has_hung_up(node) or self.is_out_of_reach(node)) for node in self.peers)

    def _on_loop(self, action: Callable[[], None]) -> None:
        async def act() -> None:
            action()

        self._loop.run(act())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            for link in self._links.values():
                link.beat()

    def _deliver(self, node: int, kind: str, body: Any) -> None:
        if kind in ("value", "abort"):
            with self._changed:
                if kind == "value":
                    self._values[node].append(body)
                else:
                    self.failure = self.failure or records.decode(Finding, body)
                self._changed.notify_all()
        elif kind not in (JOINED, LEFT):
            self.inbox.put(Message(node, kind, body))

    def _on_left(self, node: int) -> None:
        with self._changed:
            self._changed.notify_all()
        self.inbox.put(Message(node, LEFT, None))

    def _take(self, senders: Sequence[int], timeout: float) -> list[Any]:
        deadline = time.monotonic() + timeout
        with self._changed:
            while late := [sender for sender in senders if not self._values[sender]]:
                gone = list(filter(self.is_gone, late))
                if self.failure or gone or time.monotonic() > deadline:
                    break
                self._changed.wait(HEARTBEAT)
            else:
                return [self._values[sender].popleft() for sender in senders]
        if gone:
            raise self.abort(self.failure or self.blame("peer-exited", gone, "left before the job started."))
        raise self.abort(
            self.failure or self.blame("peer-unreachable", late, f"gave no answer in {timeout:.0f} s.")
        )

    def blame(self, cause: str, nodes: Sequence[int], what_happened: str) -> Finding:
        """A finding whose summary is the names of `nodes` and then `what_happened`."""
        hosts = tuple(dict.fromkeys(self.nodes[node].hostname for node in nodes))
        names = ", ".join(hosts[:4]) + f" and {len(hosts) - 4} more" * (len(hosts) > 4)
        ranks = tuple(rank for node in nodes for rank in self.nodes[node].ranks)
        return Finding(cause, "certain", f"{names} {what_happened}", ranks, hosts, remedies=advise(cause))
