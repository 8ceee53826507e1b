"""The leader's side of the rendezvous."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankup import records
from rankup.control import reconnect
from rankup.control.channel import BROKEN, Channel, frame
from rankup.control.cluster import JOINED, Cluster, ClusterError, Loop, Message
from rankup.control.handshake import Hello, Refused, greet_member
from rankup.control.port import OPENING_TIMEOUT, OnePort, listen
from rankup.control.roster import Arrival, Roster
from rankup.job.spec import Node
from rankup.report import Finding

# After a failure the leader stays a while, so that nodes still on their way hear the cause too.
_LINGER = 10.0
# An elastic job that has its minimum waits this long for nodes started at the same moment.
_LAST_CALL = 2.0
# A store client may be a leftover of an earlier job, on a host whose real node is about to answer.
_TORCHRUN_PATIENCE = 3.0
_FIRST_REMINDER = 3.0
_MOST_NOTES = 16
_HELLO_LIMIT = 16 << 10


@dataclass(frozen=True)
class Welcome:
    nodes: tuple[Node, ...]
    relay_key: str
    findings: tuple[Finding, ...]
    # Where a node reconnects once torch's store has the master port.
    control_port: int
    late: bool = False


class Leader:
    def __init__(
        self, loop: Loop, hello: Hello, say: Callable[[str], None], moved: Finding | None, fix: bool
    ) -> None:
        """`moved` says why this is not the port that was asked for; without `fix` that ends the job."""
        self._loop, self._hello, self._say = loop, hello, say
        self._roster = Roster(hello)
        self._port = OnePort(self._on_node, self._on_store_client)
        self._repairs = (moved,) if moved and fix else ()
        self._failure = None if fix else moved
        self._answered, self._expected = 1, hello.spec.nnodes
        self._waiters: dict[Arrival, asyncio.Task[None]] = {}
        self._cluster: Cluster | None = None
        self._changed = asyncio.Event()
        self._changed_at = self._started = time.monotonic()
        self._deadline = self._started + hello.spec.join_timeout

    async def call_roll(self, listener: socket.socket) -> Cluster:
        number = listener.getsockname()[1]
        await self._port.serve(listener)
        try:
            await self._wait_for_nodes()
            if self._failure:
                await self._spread(self._failure)
                raise ClusterError(self._failure)
        except BaseException:
            self._port.release()
            raise
        return await self._form_cluster(number)

    async def _wait_for_nodes(self) -> None:
        roster, reminder = self._roster, _FIRST_REMINDER
        while not self._failure and len(roster.arrivals) < roster.spec.max_nodes:
            now = time.monotonic()
            quiet = now - self._changed_at
            if roster.missing <= 0:
                if quiet > _LAST_CALL:
                    return
            elif len(roster.torchrun_callers) >= roster.missing and quiet > _TORCHRUN_PATIENCE:
                self._failure, self._expected = roster.mixed_launchers(), 0
            elif now > self._deadline:
                self._failure, self._expected = roster.timed_out(now - self._started), 0
            elif now - self._started > reminder:
                reminder = min(reminder * 3, reminder + 120)
                self._announce(f"waiting for {roster.waiting_for()}")
            await self._next_change()

    async def _spread(self, failure: Finding) -> None:
        for arrival in self._roster.arrivals:
            if arrival.channel:
                arrival.channel.send("failed", failure)
        deadline = min(time.monotonic() + _LINGER, self._deadline)
        while self._answered < self._expected and time.monotonic() < deadline:
            await self._next_change()
        if self._waiters:
            await asyncio.wait(self._waiters.values(), timeout=1)

    async def _form_cluster(self, port_number: int) -> Cluster:
        control_port, listener = OnePort(self._on_node, lambda _: False), listen(0)
        self._control_port = listener.getsockname()[1]
        seats, waiters = self._roster.seat(), list(self._waiters.values())
        nodes = tuple(node for _, node in seats)
        key = self._port.relay_key
        cluster = self._cluster = Cluster(
            self._loop,
            0,
            nodes,
            ("127.0.0.1", port_number),
            key,
            self._repairs,
            self._port,
            control_port=control_port,
        )
        for waiter in waiters:
            waiter.cancel()
        await asyncio.gather(*waiters, return_exceptions=True)
        welcome = frame("welcome", Welcome(nodes, key, self._repairs, self._control_port))
        for index, (arrival, _) in enumerate(seats):
            if arrival.channel:
                arrival.channel.send("seat", index)
                arrival.channel.send_frame(welcome)
                cluster.attach(index, arrival.channel)
        await control_port.serve(listener)
        return cluster

    async def _on_node(self, channel: Channel) -> None:
        try:
            kind, body = await asyncio.wait_for(_read_opening(channel), OPENING_TIMEOUT)
        except Refused as refusal:
            self._note_refusal(f"a node at {channel.peer} {refusal}")
            channel.close()
            return
        if kind == reconnect.KIND and self._cluster:
            self._cluster.readmit(channel, records.decode(reconnect.Request, body))
            return
        hello = records.decode(Hello, body)
        arrival = Arrival(hello, channel)
        if hello.instance == self._hello.instance:
            channel.send("yourself")
        elif self._roster.other_job(hello):
            if hello.any_script:
                self._note_refusal(f"{arrival.name} belongs to another job")
            channel.send("other job")
        elif self._cluster is None:
            self._admit(arrival, channel)
            return
        elif self._cluster.present() < self._roster.spec.max_nodes and self._roster.spec.extra_nodes:
            self._admit_late(arrival, channel, self._cluster)
            return
        else:
            self._note_refusal(f"{arrival.name} is one node too many")
            channel.send("failed", self._roster.surplus(arrival))
        channel.close()

    def _admit(self, arrival: Arrival, channel: Channel) -> None:
        self._answered += 1
        self._expected = max(self._expected, arrival.hello.spec.nnodes)
        # The job cannot start once its most impatient node has left.
        self._deadline = min(self._deadline, time.monotonic() + arrival.hello.spec.join_timeout)
        channel.send("admitted")
        if self._failure:
            channel.send("failed", self._failure)
        else:
            self._failure = self._roster.conflict(arrival)
            self._roster.arrivals.append(arrival)
        self._waiters[arrival] = asyncio.create_task(self._notice_departure(arrival, channel))
        self._change()

    def _admit_late(self, arrival: Arrival, channel: Channel, cluster: Cluster) -> None:
        index = cluster.size
        cluster.nodes.append(arrival.as_node(cluster.nodes[-1].ranks.stop))
        channel.send("admitted")
        channel.send("seat", index)
        welcome = Welcome(
            tuple(cluster.nodes), self._port.relay_key, self._repairs, self._control_port, late=True
        )
        channel.send("welcome", welcome)
        cluster.attach(index, channel)
        cluster.inbox.put(Message(index, JOINED, None))

    async def _notice_departure(self, arrival: Arrival, channel: Channel) -> None:
        """A node that leaves during the rendezvous may be started again."""
        with contextlib.suppress(*BROKEN):
            await channel.reader.read(1)
        channel.close()
        del self._waiters[arrival]
        if not self._failure and arrival in self._roster.arrivals:
            self._roster.arrivals.remove(arrival)
            self._answered -= 1
            self._change()

    def _on_store_client(self, address: str) -> bool:
        callers = self._roster.torchrun_callers
        if self._cluster is None and address not in callers and len(callers) < _MOST_NOTES:
            callers[address] = None
            self._announce(f"{address} asks for torch's store: it was started with plain torchrun")
            self._change()
        return self._cluster is not None

    def _note_refusal(self, note: str) -> None:
        if note not in self._roster.refusals and len(self._roster.refusals) < _MOST_NOTES:
            self._roster.refusals[note] = None
            self._say(f"turned away: {note}")

    def _announce(self, text: str) -> None:
        self._say(text)
        for arrival in self._roster.arrivals:
            if arrival.channel:
                arrival.channel.send("note", text)

    def _change(self) -> None:
        self._changed_at = time.monotonic()
        self._changed.set()

    async def _next_change(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), 0.1)
        self._changed.clear()


async def _read_opening(channel: Channel) -> tuple[str, Any]:
    await greet_member(channel)
    return await channel.receive(_HELLO_LIMIT)
