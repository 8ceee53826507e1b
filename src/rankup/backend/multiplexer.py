"""One connection to each peer process that this one talks to, with the frames of all their groups.

One thread serves them all, whatever the rank is doing. But waking it, and being woken by it, takes longer
than a small message does. So a caller that waits for a message may `attend`: it takes the thread's turn for
as long as frames move. While callers follow each other closely, the thread checks every few milliseconds.
"""

from __future__ import annotations

import contextlib
import itertools
import secrets
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable

from rankup.backend.cuda import BackendThread
from rankup.backend.frames import MOST_PAYLOAD, FrameStream, Receiver
from rankup.backend.transport.link import LinkClosed, PeerLink
from rankup.backend.transport.waiting import spin

_LINGER_SECONDS = 2.0
_NEXT_CALLER_SECONDS = 200e-6
_MOST_MILLISECONDS_BACK = 4
_DOZE_SECONDS = 1e-3


class Multiplexer:
    def __init__(self, rank: int) -> None:
        # Of two processes, the one with the lower name decides between their connections.
        self.process = f"{rank:06x}{secrets.token_hex(5)}"
        self.secret = secrets.token_hex(32)
        self.calls: deque[Callable[[], None]] = deque()  # Each stays here until it has returned.
        self._receivers: dict[int, Receiver] = {}
        self._slots = itertools.count()
        self._streams: dict[str, FrameStream] = {}
        self._linked: dict[int, FrameStream] = {}  # By descriptor.
        self._busy: set[int] = set()  # Those with work to do that polling might not show.
        self._poller = select.epoll()
        self._lock = threading.Lock()  # For the links and their outboxes.
        self._turn = threading.RLock()  # For reading, and for calling the receivers.
        self._serving_in = 0  # The thread that has the turn.
        self._attended_until = 0.0
        self._stands_back = False
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._stop_by: float | None = None
        self._thread = BackendThread(target=self._serve, name="rankup-messenger", daemon=True)
        self._thread.start()

    def attach(self, receiver: Receiver) -> int:
        slot = next(self._slots)
        self._receivers[slot] = receiver
        return slot

    def detach(self, slot: int) -> None:
        self._receivers.pop(slot, None)

    def add(self, process: str, link: PeerLink) -> None:
        with self._lock:
            stream = self._streams.setdefault(process, FrameStream(process))
            stream.link, self._linked[link.descriptor] = link, stream
        self._busy.add(link.descriptor)
        self._interrupt()

    def link_to(self, process: str) -> PeerLink | None:
        stream = self._streams.get(process)
        return stream.link if stream else None

    def has_backlog(self, process: str) -> bool:
        stream = self._streams.get(process)
        return bool(stream and stream.outbox)

    def post(self, process: str, header: bytes, payload: bytes | memoryview) -> None:
        """Queue a frame without blocking."""
        with self._lock:
            if (stream := self._streams.get(process)) is None:
                stream = self._streams[process] = FrameStream(process)
            if len(payload) <= MOST_PAYLOAD:
                stream.outbox.append(memoryview(header + payload))
            else:
                stream.outbox += memoryview(header), memoryview(payload)
            if (link := stream.link) is None:
                return
            try:
                stream.write(link)
                # Writing may have taken in the notice of incoming data that is being polled for.
                if stream.outbox or link.has_unannounced_data():
                    self._busy.add(link.descriptor)
                    if self._serving_in != threading.get_ident():
                        self._interrupt()
            except BaseException as error:
                self._tear(link.descriptor, error)
                raise

    def call_soon(self, call: Callable[[], None]) -> None:
        """Have the multiplexer's thread make a call. This takes no lock."""
        self.calls.append(call)
        self._interrupt()

    def attend(self, has_ended: Callable[[], bool], deadline: float) -> None:
        """Serve the connections in this thread until `has_ended()`, or until nothing moves."""
        if self._serving_in:
            return
        with self._turn:
            if self._stop_by:
                return
            try:
                self._serving_in = threading.get_ident()
                while not (has_ended() or self.calls or self._stop_by) and time.monotonic() < deadline:
                    if not (self._step() or spin(self._step) or self._doze()):
                        break
                if not self._stands_back:
                    self._step(arm=True)
            finally:
                self._serving_in = 0
                ended = has_ended()
                self._attended_until = time.monotonic() + _NEXT_CALLER_SECONDS if ended else 0.0
                if not ended if self._stands_back else self._busy:
                    self._interrupt()

    def is_serving_here(self) -> bool:
        """Whether waiting for the multiplexer's thread would be in vain."""
        return threading.get_ident() in (self._serving_in, self._thread.ident)

    def stop(self) -> None:
        """Send what is queued, within reason, then close the links."""
        self._stop_by = time.monotonic() + _LINGER_SECONDS
        self._interrupt()
        if not self.is_serving_here():
            self._thread.join(2 * _LINGER_SECONDS)

    def close_sockets(self) -> None:
        streams, self._streams, self._linked = self._streams, {}, {}
        for stream in streams.values():
            if stream.link:
                stream.link.close()
        self._wake.close()
        self._woken.close()
        self._poller.close()
        self._serving_in = -1  # For good.

    def _doze(self) -> bool:
        """Whether a link has something within a moment. One thread's wake-up is quicker than two."""
        return self._step(arm=True) or bool(self._busy or self._poller.poll(_DOZE_SECONDS))

    def _interrupt(self) -> None:
        with contextlib.suppress(OSError):  # Already rung, or closed.
            self._wake.send(b"!", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        bell, everything = select.poll(), select.poll()
        bell.register(self._woken, select.POLLIN)
        everything.register(self._woken, select.POLLIN)
        everything.register(self._poller, select.POLLIN)
        pause = 0
        try:
            while not self._may_stop():
                if self._stands_back:
                    ready = bell.poll(pause)
                else:
                    ready = everything.poll(0 if self._busy else 100 if self._stop_by else None)
                if (self._woken.fileno(), select.POLLIN) in ready:
                    self._woken.recv(4096)
                self._stands_back = True  # Before looking, so that a caller that gives up now will ring.
                if self.calls or not (self._serving_in or time.monotonic() < self._attended_until):
                    self._take_turn()
                    pause = 0
                else:
                    pause = min(pause + 1, _MOST_MILLISECONDS_BACK)
        finally:
            with self._turn, self._lock:
                self.close_sockets()

    def _take_turn(self) -> None:
        with self._turn:
            self._serving_in, self._stands_back = threading.get_ident(), False
            while self.calls:
                self.calls[0]()
                self.calls.popleft()
            self._step(arm=True)
            self._serving_in = 0

    def _may_stop(self) -> bool:
        if self._stop_by is None:
            return False
        unsent = self.calls or any(stream.outbox for stream in list(self._linked.values()))
        return not unsent or time.monotonic() > self._stop_by

    def _step(self, arm: bool = False) -> bool:
        """Give each link that may be ready one go, and return whether anything moved.

        Without `arm` a busy one stays so, which spares shared memory the system calls of its doorbell.
        """
        moved, busy, polled = False, self._busy, dict(self._poller.poll(0))
        busy.update(polled)
        for descriptor in busy.copy():
            try:
                if (stream := self._linked.get(descriptor)) and (link := stream.link):
                    moved |= self._pump(stream, link)
                    if arm or descriptor in polled:  # A doorbell may have rung for the peer's end.
                        self._arm(stream, link)
                else:
                    busy.discard(descriptor)
            except (LinkClosed, ValueError, struct.error):
                self._drop(descriptor)
            except BaseException as error:
                self._tear(descriptor, error)
                raise
        return moved

    def _pump(self, stream: FrameStream, link: PeerLink) -> bool:
        """Move up to a frame each way."""
        if stream.torn_by:
            raise LinkClosed(link.peer)
        moved = False
        while True:
            with self._lock:
                moved |= bool(stream.outbox) and stream.write(link)
                count = link.read(stream.target[stream.filled :])
            stream.filled += count
            if stream.filled < len(stream.target) or stream.advance(self._receivers):
                return moved or count > 0
            moved = True

    def _arm(self, stream: FrameStream, link: PeerLink) -> None:
        """Leave a link to the poller, unless it has more to do now."""
        with self._lock:
            reading = link.events(writing=False)
            writing = link.events(writing=True) if stream.outbox else reading
            if reading and writing:
                self._busy.discard(link.descriptor)
                if (events := reading | writing) != stream.events:
                    (self._poller.modify if stream.events else self._poller.register)(link.descriptor, events)
                    stream.events = events

    def _tear(self, descriptor: int, error: BaseException) -> None:
        """One byte more or less would give a peer wrong values, so the connection must end."""
        if stream := self._linked.get(descriptor):
            stream.torn_by = type(error).__name__
            self._busy.add(descriptor)
            self._interrupt()

    def _drop(self, descriptor: int) -> None:
        with self._lock:
            stream = self._linked.pop(descriptor)
            del self._streams[stream.process]
            with contextlib.suppress(FileNotFoundError):
                self._poller.unregister(descriptor)
            assert stream.link
            stream.link.close()
        for receiver in list(self._receivers.values()):
            receiver.lose(stream.process, stream.torn_by)
