"""Node 0's side of the rendezvous."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable

import psutil

from rankup.control.channel import BROKEN, Channel
from rankup.control.cluster import ClusterError
from rankup.control.handshake import HandshakeError, greet_caller
from rankup.control.messages import (
    OPENING,
    REPLY,
    Admitted,
    Hello,
    NodeId,
    OtherJob,
    Reconnect,
    Rejected,
    Software,
    StillWaiting,
    Welcome,
    Yourself,
)
from rankup.control.participants import Arrival, Participants
from rankup.control.plane import ControlPlane
from rankup.control.port import OPENING_TIMEOUT, OnePort, listen
from rankup.job.nodes import NODE_0, Contact
from rankup.job.spec import MOST_NODES
from rankup.report import Finding

# After a failure node 0 stays a while, so that nodes still on their way hear the cause too.
_LINGER = 10.0
# An elastic job that has its minimum waits this long for nodes started at the same moment.
_LAST_CALL = 2.0
# A store client may be a leftover of an earlier job, on a host whose real node is about to answer.
_TORCHRUN_PATIENCE = 3.0
_FIRST_REMINDER = 3.0
_MOST_NOTES = 16
_HELLO_LIMIT = 16 << 10


class RendezvousServer:
    def __init__(
        self,
        hello: Hello,
        say: Callable[[str], None],
        moved: Finding | None,
        fix: bool,
        software: Callable[[], Software] | None,
    ) -> None:
        """`moved` says why this is not the port that was asked for; without `fix` that ends the job.

        Only a job with `software` takes spares and late nodes, which must run the same.
        """
        self._hello, self._say, self._software = hello, say, software
        self._participants = Participants(hello)
        self._port = OnePort(self._on_node, self._on_store_client)
        self._repairs = (moved,) if moved and fix else ()
        self._failure = None if fix else moved
        self._answered, self._expected = 1, hello.spec.nnodes
        self._waiters: dict[Arrival, asyncio.Task[None]] = {}
        self._plane: ControlPlane | None = None
        self._changed = asyncio.Event()
        self._changed_at = self._started = time.monotonic()
        self._deadline = self._started + hello.spec.join_timeout

    async def serve(self, listener: socket.socket) -> ControlPlane:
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
        return await self._form_plane(number)

    async def _wait_for_nodes(self) -> None:
        participants, reminder = self._participants, _FIRST_REMINDER
        while not self._failure and len(participants.arrivals) < participants.spec.max_nodes:
            now = time.monotonic()
            quiet = now - self._changed_at
            if participants.missing <= 0:
                if quiet > _LAST_CALL:
                    return
            elif len(participants.torchrun_callers) >= participants.missing and quiet > _TORCHRUN_PATIENCE:
                self._failure, self._expected = participants.mixed_launchers(), 0
            elif now > self._deadline:
                self._failure, self._expected = participants.timed_out(now - self._started), 0
            elif now - self._started > reminder:
                reminder = min(reminder * 3, reminder + 120)
                self._announce(f"waiting for {participants.waiting_for()}")
            await self._next_change()

    async def _spread(self, failure: Finding) -> None:
        self._tell_all(Rejected(failure))
        deadline = min(time.monotonic() + _LINGER, self._deadline)
        while self._answered < self._expected and time.monotonic() < deadline:
            await self._next_change()
        if self._waiters:
            await asyncio.wait(self._waiters.values(), timeout=1)

    async def _form_plane(self, port_number: int) -> ControlPlane:
        control_port, listener = OnePort(self._on_node, lambda _: False), listen(0)
        self._control_port = listener.getsockname()[1]
        ordered, waiters = self._participants.in_order(), list(self._waiters.values())
        plane = ControlPlane(
            NODE_0,
            [node for _, node in ordered],
            ("127.0.0.1", port_number),
            self._port.relay_key,
            self._repairs,
            self._port,
            control_port,
        )
        self._plane, welcome = plane, self._welcome(plane)
        for waiter in waiters:
            waiter.cancel()
        await asyncio.gather(*waiters, return_exceptions=True)
        for number, (arrival, _) in enumerate(ordered):
            if arrival.channel:
                _attach(plane, number, arrival.channel, welcome)
        await control_port.serve(listener)
        return plane

    def _welcome(self, plane: ControlPlane) -> bytes:
        return REPLY.pack(
            Welcome(tuple(plane.nodes), self._port.relay_key, self._repairs, self._control_port)
        )

    async def _on_node(self, channel: Channel) -> None:
        try:
            opening = await asyncio.wait_for(_read_opening(channel), OPENING_TIMEOUT)
        except HandshakeError as refusal:
            self._note_refusal(f"a node at {channel.peer} {refusal}", refusal.remedy)
            channel.close()
            return
        if isinstance(opening, Reconnect):
            if not (self._plane and self._plane.readmit(channel, opening)):
                channel.send(REPLY, OtherJob())
                channel.close()
        elif reply := await self._refusal(Arrival(opening, channel)):
            channel.send(REPLY, reply)
            channel.close()
        elif self._plane:
            self._admit_late(Arrival(opening, channel), channel, self._plane)
        else:
            self._admit(Arrival(opening, channel), channel)

    async def _refusal(self, arrival: Arrival) -> Yourself | OtherJob | Rejected | None:
        participants, hello = self._participants, arrival.hello
        if hello.instance == self._hello.instance:
            return Yourself()
        is_extra = self._is_extra(hello)
        if why := participants.other_job(hello, is_extra):
            is_final = is_extra and participants.has_our_name(hello)
            if is_final and not self._plane:
                # Only the members show which arguments differ by node.
                return OtherJob(self._owner(), f"{why}, unless the nodes that are yet to come differ so too")
            if hello.has_searched:
                self._note_refusal(f"{arrival.name} belongs to another job: it {why}")
            return OtherJob(self._owner(), why, is_final)
        if not is_extra:
            return None
        # It may be part of a second launch of this command, whose node 0 is at another port.
        is_second_node_0 = hello.spec.node_rank == 0 and self._plane is not None
        if is_second_node_0 or (self._is_taken(hello.spec.node_rank) and not hello.has_searched):
            return OtherJob(self._owner(), "has a --node-rank that is taken")
        if self._software and len(self._plane.nodes if self._plane else participants.spares) < MOST_NODES:
            finding = participants.unfit(arrival, await asyncio.to_thread(self._software))
        else:
            finding = participants.surplus(arrival)
        if finding:
            self._note_refusal(finding.summary)
        return Rejected(finding) if finding else None

    def _owner(self) -> str:
        return f"pid {os.getpid()} of user {psutil.Process().username()} on {self._hello.hostname}"

    def _is_taken(self, node_rank: int | None) -> bool:
        if node_rank is None or not (plane := self._plane):
            return False
        in_reach = (
            plane.nodes[node] for node, link in plane.links.items() if link.contact is Contact.CONNECTED
        )
        return any(each.node_rank == node_rank for each in in_reach)

    def _is_extra(self, hello: Hello) -> bool:
        """Whether the first attempt has no place for this node."""
        participants = self._participants
        is_full = len(participants.arrivals) >= participants.spec.max_nodes and not self._failure
        return hello.spec.spare or self._plane is not None or is_full

    def _admit(self, arrival: Arrival, channel: Channel) -> None:
        participants, spec = self._participants, arrival.hello.spec
        channel.send(REPLY, Admitted())
        if self._failure:
            channel.send(REPLY, Rejected(self._failure))
        if self._is_extra(arrival.hello):
            participants.spares.append(arrival)
        else:
            self._answered += 1
            self._expected = max(self._expected, spec.nnodes)
            # The job cannot start once its most impatient node has left.
            self._deadline = min(self._deadline, time.monotonic() + spec.join_timeout)
            if not self._failure:
                self._failure = participants.conflict(arrival)
                participants.arrivals.append(arrival)
        self._waiters[arrival] = asyncio.create_task(self._notice_departure(arrival, channel))
        self._change()

    def _admit_late(self, arrival: Arrival, channel: Channel, plane: ControlPlane) -> None:
        number = len(plane.nodes)
        plane.nodes.append(arrival.as_node(late=True))
        channel.send(REPLY, Admitted())
        _attach(plane, number, channel, self._welcome(plane))
        plane.on_join(number)

    async def _notice_departure(self, arrival: Arrival, channel: Channel) -> None:
        """A node that leaves during the rendezvous may be started again."""
        with contextlib.suppress(*BROKEN):
            await channel.reader.read(1)
        channel.close()
        del self._waiters[arrival]
        if arrival in self._participants.spares:
            self._participants.spares.remove(arrival)
        elif not self._failure and arrival in self._participants.arrivals:
            self._participants.arrivals.remove(arrival)
            self._answered -= 1
            self._change()

    def _on_store_client(self, address: str) -> bool:
        callers = self._participants.torchrun_callers
        if self._plane is None and address not in callers and len(callers) < _MOST_NOTES:
            callers[address] = None
            self._announce(f"{address} asks for torch's store: it was started with plain torchrun")
            self._change()
        return self._plane is not None

    def _note_refusal(self, note: str, remedy: str = "") -> None:
        if note not in self._participants.refusals and len(self._participants.refusals) < _MOST_NOTES:
            self._participants.refusals[note] = remedy
            self._say(f"turned away: {note}")

    def _announce(self, text: str) -> None:
        self._say(text)
        self._tell_all(StillWaiting(text))

    def _tell_all(self, reply: StillWaiting | Rejected) -> None:
        for arrival in (*self._participants.arrivals, *self._participants.spares):
            if arrival.channel:
                arrival.channel.send(REPLY, reply)

    def _change(self) -> None:
        self._changed_at = time.monotonic()
        self._changed.set()

    async def _next_change(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), 0.1)
        self._changed.clear()


def _attach(plane: ControlPlane, number: int, channel: Channel, welcome: bytes) -> None:
    channel.send(REPLY, NodeId(number))
    channel.send_frame(welcome)
    plane.attach(number, channel)


async def _read_opening(channel: Channel) -> Hello | Reconnect:
    await greet_caller(channel)
    return await channel.expect(OPENING, _HELLO_LIMIT)
