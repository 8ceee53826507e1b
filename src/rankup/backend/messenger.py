"""A group's framed messages, over the connections that it shares with the other groups."""

from __future__ import annotations

import contextlib
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.frames import FrameKind
from rankup.backend.multiplexer import Multiplexer

_NOTHING = memoryview(b"")
_GOODBYE_SECONDS = 2.0


class PeerFrame(NamedTuple):
    peer: int
    number: int
    payload: memoryview


class Messenger:
    """Handlers run in the multiplexer's thread. One that raises ValueError ends the connection."""

    def __init__(self, multiplexer: Multiplexer) -> None:
        self.handlers: dict[int, Callable[[PeerFrame], None]] = {FrameKind.GOODBYE: self._on_goodbye}
        self.on_closed: list[Callable[[int], None]] = []
        self.dial: Callable[[int], None] = lambda peer: None
        self.goodbyes: dict[int, int] = {}  # How many collectives each peer had completed when it left.
        self.multiplexer = multiplexer
        self._rank = 0
        self._endpoints: Sequence[RankEndpoint] = ()
        self._connections: list[int] = []  # By peer.
        self._peers: dict[int, int] = {}  # By connection.
        self._reached: set[int] = set()
        self._closed: set[int] = set()
        # A peer may begin before this rank has read the address book.
        self._early: list[tuple[int, int, int, int, memoryview]] | None = []
        self.slot = multiplexer.attach(self)

    def start(self, endpoints: Sequence[RankEndpoint], rank: int) -> None:
        """Call it once the handlers are there."""
        self._rank, self._endpoints = rank, endpoints
        self._connections = [self.multiplexer.connection_to(endpoint.process) for endpoint in endpoints]
        self._peers = {connection: peer for peer, connection in enumerate(self._connections) if peer != rank}
        slots = [endpoint.slot for endpoint in endpoints]
        self.multiplexer.engine.open_group(self.slot, rank, list(zip(self._connections, slots, strict=True)))

        def catch_up() -> None:
            early, self._early = self._early or [], None
            for frame in early:
                with contextlib.suppress(ValueError, struct.error):
                    self.receive(*frame)

        self.multiplexer.call_soon(catch_up)

    def is_connected(self, peer: int) -> bool:
        return self.multiplexer.link_to(self._endpoints[peer].process) is not None

    def has_backlog(self, peer: int) -> bool:
        return self.multiplexer.engine.has_backlog(self._connections[peer])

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
            connection, slot = self._connections[peer], self._endpoints[peer].slot
            self.multiplexer.engine.post_frame(
                connection, slot, self._rank, kind, number, memoryview(payload)
            )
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

        self.multiplexer.call_soon(say)
        if not self.multiplexer.is_serving_here():
            said.wait(_GOODBYE_SECONDS)

    def close_peer(self, peer: int) -> None:
        if peer not in self._closed:
            self._closed.add(peer)
            for callback in self.on_closed:
                callback(peer)

    def receive(self, connection: int, source: int, kind: int, number: int, payload: memoryview) -> None:
        if self._early is not None:
            self._early.append((connection, source, kind, number, payload))
        elif kind in self.handlers and (self._peers.get(connection) == source or kind == FrameKind.MISMATCH):
            self.handlers[kind](PeerFrame(source, number, payload))
        else:
            raise ValueError("a frame is of no known kind, or not from a member")

    def lose(self, connection: int) -> None:
        if self._early is not None and self._peers:  # Its goodbye may be among the early frames.
            self.multiplexer.call_soon(lambda: self.lose(connection))
        elif (peer := self._peers.get(connection)) is not None:
            self.close_peer(peer)

    def _on_goodbye(self, frame: PeerFrame) -> None:
        self.goodbyes[frame.peer] = frame.number
        self.close_peer(frame.peer)
