"""The nodes of a job after the rendezvous: a star of links with node 0 at its centre."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import psutil

from rankup import records
from rankup.control import reconnect, relay
from rankup.control.channel import Channel
from rankup.control.link import NodeLink, Pace, beat_interval
from rankup.control.messages import Reconnect, Topic
from rankup.control.port import OnePort
from rankup.job.nodes import NODE_0
from rankup.job.spec import Node
from rankup.report import Finding

T = TypeVar("T")
# Of the messages that come before their listener.
_MOST_HELD, _MOST_TOPICS = 1 << 17, 16
_CONNECT_TIME = 1.0


class ControlPlane:
    """Only the event loop's thread may call it. `nodes` is by id, and grows on node 0 as nodes join."""

    def __init__(
        self,
        here: int,
        nodes: Sequence[Node],
        address: tuple[str, int],
        relay_key: str = "",
        findings: Sequence[Finding] = (),
        port: OnePort | None = None,
        control_port: OnePort | None = None,
    ) -> None:
        self.here, self.nodes = here, list(nodes)
        # Node 0's port, as this node reaches it.
        self.address = address
        # What the rendezvous repaired on its way.
        self.findings = tuple(findings)
        # To all other nodes on node 0, else to node 0 alone.
        self.links: dict[int, NodeLink] = {}
        # The same on all nodes, and no secret.
        self.run_id = hashlib.sha256(relay_key.encode() or os.urandom(16)).hexdigest()[:12]
        # This node's ends of its connections.
        self._own_addresses: set[str] = set()
        self.on_join: Callable[[int], None] = lambda _: None
        self.on_contact: Callable[[int], None] = lambda _: None
        self._port, self._control_port, self._relay_key = port, control_port, relay_key
        self._holds_port, self._control_port_number = True, 0
        self._pace = Pace()
        self._tasks: list[asyncio.Task[None]] = []
        self._listeners: dict[str, Callable[[int, Any], None]] = {}
        self._held: defaultdict[str, deque[tuple[int, Any]]] = defaultdict(partial(deque, (), _MOST_HELD))

    @property
    def is_node_0(self) -> bool:
        return self.here == NODE_0

    def listen(self, topic: Topic[T], handler: Callable[[int, T], None]) -> None:
        """`handler` gets each sender and message, from the first. One of the wrong shape is dropped."""

        def deliver(node: int, body: Any) -> None:
            try:
                message = topic.read(body)
            except records.RecordError:
                return
            handler(node, message)

        self._listeners[topic.name] = deliver
        for node, body in self._held.pop(topic.name, ()):
            deliver(node, body)

    def send(self, topic: Topic[T], message: T, to: Iterable[int]) -> None:
        """Never waits. Nodes that this one has no link to, itself among them, are skipped."""
        if links := [self.links[node] for node in to if node in self.links]:
            data = topic.pack(message)
            for link in links:
                link.send(data)

    async def reaches_other_ports(self) -> bool:
        """Whether this node can call node 0 at a port that is not the master port."""
        if self.is_node_0:
            return True
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            opening = asyncio.open_connection(self.address[0], self._control_port_number)
            (await asyncio.wait_for(opening, _CONNECT_TIME))[1].close()
            return True
        return False

    def own_link_is_down(self) -> bool:
        """Whether the interface that this node talks to the others through has lost its carrier."""
        states = psutil.net_if_stats()
        return any(
            not states[name].isup
            for name, assigned in psutil.net_if_addrs().items()
            if name in states and any(each.address in self._own_addresses for each in assigned)
        )

    def route_store(self, port: int) -> None:
        """On node 0: pass torch store connections to the master port on to this local port."""
        if self._port:
            self._port.store_port = port

    def bar_from_store(self, addresses: Iterable[str]) -> None:
        """On node 0: the ranks of a node that was given up must not reach a later attempt's store."""
        if self._port:
            self._port.barred = set(addresses)

    def release_port(self) -> None:
        """Leave the master port to torch's store: node 0 stops listening, and the others dialling."""
        self._holds_port = False
        if self._port:
            self._port.release()

    def relay_env(self) -> dict[str, str]:
        """The environment with which our backend relays through the master port."""
        return relay.environment(self._relay_key, self.address) if self._relay_key else {}

    async def close(self) -> None:
        self.release_port()
        for task in self._tasks:
            task.cancel()
        if self._control_port:
            self._control_port.release()
        self.on_contact = lambda _: None
        links = self.links.values()
        for link in links:
            link.say_goodbye()
        deadline = time.monotonic() + 1
        while any(link.channel for link in links) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        for link in links:
            link.drop()

    def attach(self, node: int, channel: Channel) -> None:
        """Start talking to `node`. For the rendezvous, as are the next two."""
        if not self._tasks:
            self._tasks.append(asyncio.create_task(self._beat()))
        link = self.links[node] = NodeLink(
            partial(self._deliver, node), lambda: self.on_contact(node), self._pace
        )
        link.attach(channel)
        self._own_addresses.add(channel.own_address)

    def keep_connected(self, name: str, control_port: int) -> None:
        """On any other node: reconnect to node 0's `control_port`, or its master port while it has that."""
        host, master_port = self.address
        self._control_port_number = control_port

        def ports() -> list[int]:
            return [master_port, control_port] if self._holds_port else [control_port]

        work = reconnect.keep_connected(self.links[NODE_0], host, name, ports, self._relay_key, self.here)
        self._tasks.append(asyncio.create_task(work))

    def readmit(self, channel: Channel, request: Reconnect) -> bool:
        """On node 0: take back a node whose connection broke, if it is this job's."""
        link = self.links.get(request.node)
        if not (link and request.key.isascii() and hmac.compare_digest(request.key, self._relay_key)):
            return False
        reconnect.answer(link, channel, request)
        return True

    async def _beat(self) -> None:
        interval = beat_interval(len(self.nodes))
        while True:
            # Nodes whose clocks agree beat together, which wakes node 0 once and not for each of them.
            await asyncio.sleep(1.5 * interval - (time.time() + interval / 2) % interval)
            for link in list(self.links.values()):
                link.beat()

    def _deliver(self, node: int, topic: str, body: Any) -> None:
        if listener := self._listeners.get(topic):
            listener(node, body)
        elif topic in self._held or len(self._held) < _MOST_TOPICS:
            self._held[topic].append((node, body))
