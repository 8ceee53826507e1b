"""The line to one node. It outlives its connections: every message arrives once, in order, when it can."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rankup import records
from rankup.control import framing
from rankup.control.channel import BROKEN, Channel, frame

HEARTBEAT = 0.5
# A connection is given up after this many beats with no answer, since a new one may pass where it does not.
# Beats and not seconds: a process that was stopped has not been listening.
_MOST_UNANSWERED = 30
# Beyond this much, the oldest messages for a node that stays away are dropped.
_OUTBOX_LIMIT = 2 * framing.MEMBER_LIMIT
# A beat says how many messages have arrived. `from` gives the number of the next one, after a reconnection.
_BEAT, _FROM, _BYE = "beat", "from", "bye"


class Link:
    """Only the event loop's thread may call it. Any thread may read its attributes."""

    def __init__(self, deliver: Callable[[str, Any], None], on_left: Callable[[], None]) -> None:
        self.channel: Channel | None = None
        self.heard_at = time.monotonic()
        # When the connection was closed or reset, as a killed process's is, unless a new one has been made.
        self.closed_at: float | None = None
        # Whether the node has said that it leaves.
        self.has_left = False
        self.received = 0
        self.is_down = asyncio.Event()
        self._deliver, self._on_left = deliver, on_left
        self._outbox: deque[bytes] = deque()
        self._outbox_size = self._first_in_outbox = self._unanswered = 0
        self._reader: asyncio.Task[None] | None = None

    def attach(self, channel: Channel, peer_received: int = 0) -> None:
        """Go on over `channel`, from the first message that the node lacks."""
        self.drop()
        self.channel, self.closed_at = channel, None
        self.heard_at, self._unanswered = time.monotonic(), 0
        self.is_down.clear()
        self._forget(peer_received)
        for data in (frame(_FROM, self._first_in_outbox), *self._outbox):
            channel.send_frame(data)
        self._reader = asyncio.create_task(self._read(channel))

    def send(self, data: bytes) -> None:
        if self.has_left:
            return
        self._outbox.append(data)
        self._outbox_size += len(data)
        while self._outbox_size > _OUTBOX_LIMIT:
            self._forget(self._first_in_outbox + 1)
        if self.channel:
            self.channel.send_frame(data)

    def beat(self) -> None:
        self._unanswered += 1
        if self._unanswered > _MOST_UNANSWERED:
            self.drop()
        elif self.channel:
            self.channel.send(_BEAT, self.received)

    def say_goodbye(self) -> None:
        """The node answers by closing the connection. If we closed first, its last message could be lost."""
        self.send(frame(_BYE))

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
            while not self.has_left:
                self._take(*await channel.receive())
        self.channel, self._reader, self.closed_at = None, None, time.monotonic()
        channel.close()
        self.is_down.set()

    def _take(self, kind: str, body: Any) -> None:
        self.heard_at, self._unanswered = time.monotonic(), 0
        if kind == _BEAT:
            self._forget(records.decode(int, body))
        elif kind == _FROM:
            self.received = records.decode(int, body)
        elif kind == _BYE:
            self.has_left = True
            self._on_left()
        else:
            self.received += 1
            self._deliver(kind, body)
