"""The link to one node. It outlives its connections: every message arrives once, in order, when it can."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.messages import LINK, Beat, Goodbye, Resend
from rankup.job.nodes import Contact

# After so many beats with no answer a node is silent, and its connection is given up, since a new one may
# pass where it does not. Beats and not seconds: a process that was stopped has not been listening.
_SILENT_AFTER, _MOST_UNANSWERED = 4, 30
# Beyond this much, the oldest messages for a node that stays away are dropped.
_SLICE = 0.005
_OUTBOX_LIMIT = 2 * framing.MEMBER_LIMIT


def beat_interval(nodes: int) -> float:
    """In seconds. It grows with a large job, so that node 0's work does not."""
    return 0.5 * max(nodes / 128, 1.0)


class Pace:
    """Links that share one take their messages in slices of time, so that no burst holds the timers up."""

    def __init__(self) -> None:
        # When this turn of the loop took its first message.
        self._began: float | None = None

    async def wait(self) -> None:
        while self._began is not None and time.monotonic() - self._began > _SLICE:
            await asyncio.sleep(0)
        if self._began is None:
            self._began = time.monotonic()
            asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._began = None


class NodeLink:
    """Only the event loop's thread may call it. Any thread may read its attributes."""

    def __init__(
        self, deliver: Callable[[str, Any], None], on_contact: Callable[[], None], pace: Pace
    ) -> None:
        self.channel: Channel | None = None
        self.contact = Contact.CONNECTED
        self.received = 0
        self.is_down = asyncio.Event()
        self._deliver, self._on_contact, self._pace = deliver, on_contact, pace
        self._heard_at = time.monotonic()
        self._outbox: deque[bytes] = deque()
        self._outbox_size = self._first_in_outbox = self._unanswered = 0
        self._reader: asyncio.Task[None] | None = None

    @property
    def unheard_for(self) -> float:
        return time.monotonic() - self._heard_at

    def attach(self, channel: Channel, peer_received: int = 0) -> None:
        """Go on over `channel`, from the first message that the node lacks."""
        self.drop()
        self.channel = channel
        self.is_down.clear()
        self._forget(peer_received)
        for data in (LINK.pack(Resend(self._first_in_outbox)), *self._outbox):
            channel.send_frame(data)
        self._reader = asyncio.create_task(self._read(channel))
        self._hear()

    def send(self, data: bytes) -> None:
        if self.contact is Contact.LEFT:
            return
        self._outbox.append(data)
        self._outbox_size += len(data)
        while self._outbox_size > _OUTBOX_LIMIT:
            self._forget(self._first_in_outbox + 1)
        if self.channel:
            self.channel.send_frame(data)

    def beat(self) -> None:
        self._unanswered += 1
        if self._unanswered > _SILENT_AFTER and self.contact is Contact.CONNECTED:
            self.become(Contact.SILENT)
        if self._unanswered > _MOST_UNANSWERED:
            self.drop()
        elif self.channel:
            self.channel.send(LINK, Beat(self.received))

    def say_goodbye(self) -> None:
        """The node answers by closing the connection. If we closed first, its last message could be lost."""
        self.send(LINK.pack(Goodbye()))

    def drop(self) -> None:
        if self._reader:
            self._reader.cancel()
        if self.channel:
            self.channel.writer.transport.abort()
        self.channel = self._reader = None
        self.is_down.set()

    def _forget(self, up_to: int) -> None:
        while self._outbox and self._first_in_outbox < up_to:
            self._outbox_size -= len(self._outbox.popleft())
            self._first_in_outbox += 1

    async def _read(self, channel: Channel) -> None:
        with contextlib.suppress(*BROKEN):
            while self.contact is not Contact.LEFT:
                frame = await channel.read_frame()
                await self._pace.wait()
                message = framing.unpack(frame)
                self._take(message["kind"], message.get("body"))
        self.channel = self._reader = None
        channel.close()
        self.is_down.set()
        self.become(Contact.HUNG_UP)

    def _take(self, topic: str, body: Any) -> None:
        self._hear()
        if topic != LINK.name:
            self.received += 1
            self._deliver(topic, body)
        elif isinstance(message := LINK.read(body), Beat):
            self._forget(message.received)
        elif isinstance(message, Resend):
            self.received = message.first
        else:
            self.become(Contact.LEFT)

    def _hear(self) -> None:
        self._heard_at, self._unanswered = time.monotonic(), 0
        self.become(Contact.CONNECTED)

    def become(self, contact: Contact) -> None:
        if self.contact not in (contact, Contact.LEFT):
            self.contact = contact
            self._on_contact()
