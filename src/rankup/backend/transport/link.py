"""The interface of a transport."""

from __future__ import annotations

import abc

from rankup.backend.native import core


class LinkClosed(Exception):
    """The peer closed its end, or broke the protocol."""

    def __init__(self, peer: int) -> None:
        super().__init__(peer)
        self.peer = peer


class PeerLink(abc.ABC):
    """A byte stream to the rank `peer` of the group. Data moves in pieces of at most `piece` bytes."""

    channel: core.CoreChannel | None = None  # With one, the core can drive it.
    is_ring = False  # Whether that is shared memory.

    def __init__(self, peer: int, descriptor: int, piece: int, description: str) -> None:
        self.peer = peer
        self.descriptor = descriptor
        self.piece = piece
        self.description = description

    def for_core(self) -> PeerLink:
        """The link to use in place of this one, which has carried nothing yet. The peer must do the same."""
        return self

    @abc.abstractmethod
    def write(self, data: memoryview) -> int:
        """Send the start of `data`, and return how many bytes went: 0 if the link is full."""

    def write_first(self, data: memoryview) -> int:
        """Like `write`, where another follows at once. The peer may learn of both together."""
        return self.write(data)

    @abc.abstractmethod
    def read(self, into: memoryview) -> int:
        """Fill the start of `into`, and return how many bytes came: 0 if none are there."""

    @abc.abstractmethod
    def borrow(self, size: int) -> memoryview | None:
        """The next piece, of `size` bytes, once all of it is there. It is valid until `release`."""

    @abc.abstractmethod
    def release(self) -> None:
        """Move past the borrowed piece."""

    @abc.abstractmethod
    def events(self, writing: bool) -> int:
        """What to poll `descriptor` for before the next write or read; 0 if there is no need to wait."""

    @abc.abstractmethod
    def close(self) -> None: ...


class StreamLink(PeerLink):
    """A link whose bytes come in any portions, so that a piece has to be collected."""

    _landing = memoryview(b"")
    _landed = 0

    def borrow(self, size: int) -> memoryview | None:
        if len(self._landing) < size:
            self._landing = memoryview(bytearray(size))
        if self._landed < size:
            self._landed += self.read(self._landing[self._landed : size])
        return self._landing[:size] if self._landed == size else None

    def release(self) -> None:
        self._landed = 0
