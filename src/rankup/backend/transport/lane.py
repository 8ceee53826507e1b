"""A link with no connection of its own: its bytes travel in frames, over one that several groups share.

The writer may be `WINDOW` bytes ahead of the reader. So the thread that takes the frames off the connection
never has to wait for a reader, and one group cannot hold up another.
"""

from __future__ import annotations

import contextlib
import os
import select
from collections import deque
from collections.abc import Callable

from rankup.backend.transport.link import LinkClosed, StreamLink

PIECE = 64 * 1024
WINDOW = 8 * PIECE


class Bell:
    """Wakes the one thread that uses a group's lanes."""

    def __init__(self) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.descriptor = reader
        self._reader, self._writer = os.fdopen(reader, "rb", 0), os.fdopen(writer, "wb", 0)

    def ring(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # Closed.
            self._writer.write(b"!")

    def has_rung(self) -> bool:
        return bool(self._reader.read(4096))

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class Lane(StreamLink):
    def __init__(
        self, peer: int, bell: Bell, send: Callable[[memoryview], None], give_credit: Callable[[int], None]
    ) -> None:
        super().__init__(peer, bell.descriptor, PIECE, "a connection shared with other groups")
        self._bell, self._send, self._give_credit = bell, send, give_credit
        self._arrived: deque[memoryview] = deque()
        self._closed = False
        # Totals, so that each is changed by one thread only.
        self._written = self._acknowledged = 0
        self._received = self._read = self._reported = 0

    def on_bytes(self, data: memoryview) -> None:
        self._received += len(data)
        if not data or self._received > self._read + WINDOW:
            raise ValueError("the peer has overrun the window")
        self._arrived.append(data)
        self._bell.ring()

    def on_credit(self, total: int) -> None:
        if not self._acknowledged <= total <= self._written:
            raise ValueError("the peer has read what was not written")
        self._acknowledged = total
        self._bell.ring()

    def write(self, data: memoryview) -> int:
        if self._closed:
            raise LinkClosed(self.peer)
        if size := min(len(data), PIECE, self._room()):
            self._written += size
            self._send(data[:size])
        return size

    def read(self, into: memoryview) -> int:
        closed = self._closed  # Before looking, since the last bytes come before the end.
        if not self._arrived:
            if closed:
                raise LinkClosed(self.peer)
            return 0
        piece = self._arrived[0]
        size = min(len(piece), len(into))
        into[:size] = piece[:size]
        if size < len(piece):
            self._arrived[0] = piece[size:]
        else:
            self._arrived.popleft()
        self._read += size
        if self._read - self._reported >= WINDOW // 4:
            self._reported = self._read
            self._give_credit(self._read)
        return size

    def events(self, writing: bool) -> int:
        # The bell may have rung for another lane, which the caller must then try again too.
        ready = self._bell.has_rung() or self._closed or (self._room() if writing else self._arrived)
        return 0 if ready else select.POLLIN

    def close(self) -> None:
        self._closed = True
        self._bell.ring()

    def _room(self) -> int:
        return self._acknowledged + WINDOW - self._written
