"""A group's framed messages, over the connections that it shares with the other groups."""

from __future__ import annotations

import contextlib
import enum
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.frames import HEADER, MOST_PAYLOAD, Header
from rankup.backend.multiplexer import Multiplexer

_NOTHING = memoryview(b"")
_GOODBYE_SECONDS = 2.0


class FrameKind(enum.IntEnum):
    # Send and recv.
    OFFER = 1
    ACCEPT = 2
    DATA = 3
    RECEIPT = 4
    # Health.
    STATUS = 5
    FAULT = 6
    GOODBYE = 7
    GONE = 8
    # Links.
    DIAL = 9
    VOTE = 10
    BYTES = 11
    CREDIT = 12


class PeerFrame(NamedTuple):
    peer: int
    number: int
    payload: memoryview


class Messenger:
    """Handlers run with the multiplexer's turn. One that raises ValueError ends the connection."""

    def __init__(self, multiplexer: Multiplexer) -> None:
        self.handlers: dict[int, Callable[[PeerFrame], None]] = {FrameKind.GOODBYE: self._on_goodbye}
        self.on_closed: list[Callable[[int], None]] = []
        self.on_torn: Callable[[int, str], None] = lambda peer, error: None
        self.place_for: Callable[[int, int], memoryview | None] = lambda peer, number: None
        self.dial: Callable[[int], None] = lambda peer: None
        self.goodbyes: dict[int, int] = {}  # How many collectives each peer had completed when it left.
        self.multiplexer = multiplexer
        self._rank = 0
        self._endpoints: Sequence[RankEndpoint] = ()
        self._peers: dict[str, int] = {}
        self._reached: set[int] = set()
        self._closed: set[int] = set()
        # A peer may begin before this rank has read the address book.
        self._early: list[tuple[str, Header, memoryview]] | None = []
        self.slot = multiplexer.attach(self)

    def start(self, endpoints: Sequence[RankEndpoint], rank: int) -> None:
        """Call it once the handlers are there."""
        self._rank, self._endpoints = rank, endpoints
        self._peers = {endpoint.process: peer for peer, endpoint in enumerate(endpoints) if peer != rank}

        def catch_up() -> None:
            early, self._early = self._early or [], None
            for frame in early:
                with contextlib.suppress(ValueError, struct.error):
                    self.receive(*frame)

        self.multiplexer.call_soon(catch_up)

    def is_connected(self, peer: int) -> bool:
        return self.multiplexer.link_to(self._endpoints[peer].process) is not None

    def reach(self, peer: int) -> None:
        """See to a connection, in the background."""
        if peer not in self._reached:
            self._reached.add(peer)
            if not self.is_connected(peer) and peer not in self._closed:
                self.dial(peer)

    def post(
        self, peer: int, kind: FrameKind, number: int = 0, payload: bytes | memoryview = _NOTHING
    ) -> None:
        """Queue a frame without blocking. A frame for a peer that is gone is dropped."""
        if peer not in self._closed:
            endpoint = self._endpoints[peer]
            header = HEADER.pack(endpoint.slot, self._rank, kind, number, len(payload))
            self.multiplexer.post(endpoint.process, header, payload)
            if peer not in self._reached:
                self.reach(peer)

    def stop(self, completed: int) -> None:
        """Say goodbye, with the number of collectives that this rank has completed."""
        said = threading.Event()

        def say() -> None:
            self.multiplexer.detach(self.slot)
            for peer in filter(self.is_connected, self._peers.values()):
                self.post(peer, FrameKind.GOODBYE, completed)
            said.set()

        # Not in this thread: the garbage collector may have stopped it under the multiplexer's lock.
        self.multiplexer.call_soon(say)
        if not self.multiplexer.is_serving_here():
            said.wait(_GOODBYE_SECONDS)

    def close_peer(self, peer: int) -> None:
        if peer not in self._closed:
            self._closed.add(peer)
            for callback in self.on_closed:
                callback(peer)

    def place(self, process: str, header: Header) -> memoryview:
        if header.kind == FrameKind.DATA:
            place = self.place_for(header.source, header.number)
            if place is not None and len(place) == header.size and self._peers.get(process) == header.source:
                return place
        elif header.size <= MOST_PAYLOAD:
            return memoryview(bytearray(header.size))
        raise ValueError("a frame is too long, or was not asked for")

    def receive(self, process: str, header: Header, payload: memoryview) -> None:
        if self._early is not None:
            self._early.append((process, header, payload))
        elif self._peers.get(process) == header.source and header.kind in self.handlers:
            self.handlers[header.kind](PeerFrame(header.source, header.number, payload))
        else:
            raise ValueError("a frame is of no known kind, or not from a member")

    def lose(self, process: str, torn_by: str) -> None:
        if self._early is not None and self._peers:  # Its goodbye may be among the early frames.
            self.multiplexer.call_soon(lambda: self.lose(process, torn_by))
        elif (peer := self._peers.get(process)) is not None:
            if torn_by:
                self.on_torn(peer, torn_by)
            self.close_peer(peer)

    def _on_goodbye(self, frame: PeerFrame) -> None:
        self.goodbyes[frame.peer] = frame.number
        self.close_peer(frame.peer)
