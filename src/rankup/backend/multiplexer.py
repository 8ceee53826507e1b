"""One connection to each peer process that this one talks to, with the frames of all their groups.

The `engine` moves the frames, and matches the messages. The multiplexer has the links, and the thread that
serves the engine and hands every other frame to its group.
"""

from __future__ import annotations

import itertools
import secrets
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from rankup.backend import native
from rankup.backend.cuda import BackendThread
from rankup.backend.engine import PythonEngine
from rankup.backend.frames import Event, FrameKind
from rankup.backend.native import core
from rankup.backend.transport.link import PeerLink

_LINGER_SECONDS = 2.0
_LINGER_POLL_MILLISECONDS = 2


class Receiver(Protocol):
    """A group. Only the multiplexer's thread calls it. ValueError ends a connection."""

    def receive(self, connection: int, source: int, kind: int, number: int, payload: memoryview) -> None: ...

    def lose(self, connection: int) -> None: ...


class Multiplexer:
    def __init__(self, rank: int) -> None:
        # Of two processes, the one with the lower name decides between their connections.
        self.process = f"{rank:06x}{secrets.token_hex(5)}"
        self.secret = secrets.token_hex(32)
        self.has_core = native.is_enabled()
        self.engine: core.Engine | PythonEngine = core.Engine() if self.has_core else PythonEngine()
        self._calls: deque[Callable[[], None]] = deque()
        self._receivers: dict[int, Receiver] = {}
        self._slots, self._numbers = itertools.count(), itertools.count()
        self._connections: dict[str, int] = {}  # By process.
        self._links: dict[int, PeerLink] = {}  # By connection.
        self._stop_by: float | None = None
        self._thread = BackendThread(target=self._serve, name="rankup-messenger", daemon=True)
        self._thread.start()

    def attach(self, receiver: Receiver) -> int:
        slot = next(self._slots)
        self._receivers[slot] = receiver
        return slot

    def detach(self, slot: int) -> None:
        self._receivers.pop(slot, None)
        self.engine.close_group(slot)

    def connection_to(self, process: str) -> int:
        """Its number in the engine, which holds its frames until it has a link."""
        if process not in self._connections:
            self._connections.setdefault(process, next(self._numbers))
        return self._connections[process]

    def add(self, process: str, link: PeerLink) -> None:
        connection = self.connection_to(process)
        link = self._links[connection] = link.for_core() if self.has_core else link
        self.engine.connect(connection, link)

    def link_to(self, process: str) -> PeerLink | None:
        return self._links.get(self.connection_to(process))

    def call_soon(self, call: Callable[[], None]) -> None:
        """Have the multiplexer's thread make a call."""
        self._calls.append(call)
        self.engine.summon()

    def is_serving_here(self) -> bool:
        """Whether waiting for the multiplexer's thread would be in vain."""
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Send what is queued, within reason, then close the links."""
        self._stop_by = time.monotonic() + _LINGER_SECONDS
        self.engine.summon()
        if not self.is_serving_here():
            self._thread.join(2 * _LINGER_SECONDS)

    def close_sockets(self) -> None:
        self.engine.disown()
        self._close_links()

    def _close_links(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _serve(self) -> None:
        try:
            while self._stop_by is None:
                self._step(patience=-1)
            self._step(patience=0)
            while self._has_unsent() and time.monotonic() < self._stop_by:
                self._step(_LINGER_POLL_MILLISECONDS)
        finally:
            self.engine.close()
            self._close_links()

    def _step(self, patience: int) -> None:
        events, callbacks = self.engine.serve(patience)
        for callback in callbacks:
            callback()
        for event in events:
            self._hand_on(event)
        while self._calls:
            self._calls.popleft()()

    def _has_unsent(self) -> bool:
        return bool(self._calls) or any(map(self.engine.has_backlog, list(self._links)))

    def _hand_on(self, event: Event) -> None:
        connection, slot, source, kind, number, payload = event
        if connection not in self._links and kind != FrameKind.MISMATCH:
            return  # An earlier event has ended it.
        try:
            if kind == FrameKind.LOST:
                self._drop(connection)
            elif receiver := self._receivers.get(slot):
                receiver.receive(connection, source, kind, number, memoryview(payload))
        except (ValueError, struct.error):
            self._drop(connection)

    def _drop(self, connection: int) -> None:
        self.engine.disconnect(connection)
        self._links.pop(connection).close()
        for receiver in list(self._receivers.values()):
            receiver.lose(connection)
