"""Finds a link for each channel to each peer, by trying every way and keeping the first that works.

Of each pair, the lower rank decides. It tries shared memory before anything else. Then both sides dial,
since a firewall may pass one direction only; it may drop packets in silence, so no attempt waits for
another to fail, and the better ways merely get a head start. The lower rank confirms the first connection
that passes the handshake, and the rest are closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import socket
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from rankup.backend.bootstrap import addresses, handshake
from rankup.backend.bootstrap.roster import Roster
from rankup.backend.errors import UnreachableError
from rankup.backend.settings import Settings
from rankup.backend.transport import shm
from rankup.backend.transport.link import Link
from rankup.backend.transport.tcp import TcpLink
from rankup.wire import relay

COLLECTIVES, MESSAGES = CHANNELS = (0, 1)
# Shared memory that a rank writes to, in each group.
_MEMORY_BUDGET = {COLLECTIVES: 2048 * 1024, MESSAGES: 512 * 1024}
# With smaller slots a message spends its time in thread switches, so links to a few neighbours get these.
_FEW_NEIGHBOURS, _ROOMY_SLOT = 3, 128 * 1024

_HEAD_START = 0.1
_RELAY_AFTER = 1.5
_REDIAL_AFTER = 1.0
_GREETING_PATIENCE = 10.0
_RELAYED, _DIALLED_IN = "relay", "dialled in"
_STALLED = "connected, but large packets got no answer"

# How each peer process was reached before, so that later groups do not wait for the other ways again.
_known_ways: dict[str, str] = {}


@dataclass
class _Wanted:
    """One link that is being looked for."""

    peer: int
    channel: int
    link: Link | None = None
    memory_tried: asyncio.Event = field(default_factory=asyncio.Event)
    found: asyncio.Event = field(default_factory=asyncio.Event)
    attempts: dict[str, str] = field(default_factory=dict)
    # A peer that gives up first resets and refuses, which must not hide why both waited.
    stalled: set[str] = field(default_factory=set)


class Mesh:
    def __init__(self, roster: Roster, rank: int, settings: Settings, patience: float) -> None:
        self._roster = roster
        self._rank = rank
        self._own = roster.cards[rank]
        self._settings = settings
        self._patience = patience
        self._neighbours = sum(card.network == self._own.network for card in roster.cards) - 1
        self._chosen: set[socket.socket] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        peers = [peer for peer in range(len(roster.cards)) if peer != rank]
        self._wanted = {(peer, channel): _Wanted(peer, channel) for peer in peers for channel in CHANNELS}

    async def connect(self, listeners: list[socket.socket]) -> list[dict[int, Link]]:
        """For each channel, the links by peer."""
        for listener in listeners:
            self._spawn(self._listen(listener))
        searches = [self._spawn(self._search(wanted)) for wanted in self._wanted.values()]
        finished, _ = await asyncio.wait(searches, timeout=self._patience)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        links: list[dict[int, Link]] = [{} for _ in CHANNELS]
        try:
            for search in finished:
                search.result()
            for wanted in self._wanted.values():
                if wanted.link is None:
                    raise self._unreachable(wanted)
                links[wanted.channel][wanted.peer] = wanted.link
        except BaseException:
            for connection in self._chosen:
                connection.close()
            raise
        return links

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _search(self, wanted: _Wanted) -> None:
        card = self._roster.cards[wanted.peer]
        decides = self._rank < wanted.peer
        if decides and self._own.doorbell and card.doorbell:
            await self._share_memory(wanted)
        wanted.memory_tried.set()
        if wanted.link:
            return
        known = _known_ways.get(card.process)
        attempts = []
        for index, address in enumerate(addresses.candidates(self._own, card, self._settings.interfaces)):
            delay = 0.0 if address == known else _HEAD_START * (2 * bool(index) + (not decides))
            attempts.append(self._spawn(self._dial(wanted, address, delay)))
        if relay.available():
            attempts.append(self._spawn(self._use_relay(wanted, 0.0 if known == _RELAYED else _RELAY_AFTER)))
        await wanted.found.wait()
        for attempt in attempts:
            attempt.cancel()

    async def _share_memory(self, wanted: _Wanted) -> None:
        with contextlib.suppress(OSError), self._attempt(socket.socket(socket.AF_UNIX)) as connection:
            connection.connect(f"\0{self._roster.cards[wanted.peer].doorbell}")
            handshake.require_same_user(connection)
            await self._greet(connection, wanted)
            slot = shm.slot_size(_MEMORY_BUDGET[wanted.channel], self._neighbours)
            slot = max(slot, _ROOMY_SLOT) if self._neighbours <= _FEW_NEIGHBOURS else slot
            memory = await handshake.offer_memory(connection, slot)
            await self._settle(wanted, shm.ShmLink(wanted.peer, connection, memory, first=True), "")

    async def _dial(self, wanted: _Wanted, address: str, delay: float) -> None:
        port = self._roster.cards[wanted.peer].port
        family, name = (socket.AF_INET6, f"[{address}]") if ":" in address else (socket.AF_INET, address)
        target = f"{name}:{port}"
        loop = asyncio.get_running_loop()
        await asyncio.sleep(delay)
        while not wanted.link:
            connected_at = math.inf
            try:
                with self._attempt(socket.socket(family)) as connection:
                    wanted.attempts[target] = "no answer"
                    await loop.sock_connect(connection, (address, port))
                    wanted.attempts[target], connected_at = _STALLED, loop.time()
                    await self._greet(connection, wanted)
                    await self._settle(wanted, TcpLink(wanted.peer, connection, f"TCP to {target}"), address)
            except OSError as error:
                wanted.attempts[target] = os.strerror(error.errno) if error.errno else str(error)
                if loop.time() - connected_at > _REDIAL_AFTER:
                    wanted.stalled.add(target)
                await asyncio.sleep(_REDIAL_AFTER)

    async def _use_relay(self, wanted: _Wanted, delay: float) -> None:
        await asyncio.sleep(delay)
        low, high = sorted((self._rank, wanted.peer))
        pair = f"{self._roster.round}/{low}/{high}/{wanted.channel}"
        wanted.attempts["the relay"] = "no answer"
        try:
            relayed = await asyncio.wrap_future(_connect_through_relay(pair, self._patience))
            with self._attempt(relayed) as connection:
                if self._rank == low:
                    await self._greet(connection, wanted)
                else:
                    await handshake.answer(connection, self._roster.secret, self._rank)
                await self._settle(
                    wanted, TcpLink(wanted.peer, connection, "TCP through the relay"), _RELAYED
                )
        except OSError as error:
            wanted.attempts["the relay"] = str(error)

    async def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # Out of descriptors, until the strangers that hold them are dropped.
                await asyncio.sleep(_HEAD_START)
            else:
                self._spawn(self._admit(connection))

    async def _admit(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, asyncio.TimeoutError), self._attempt(connection):
            local = connection.family == socket.AF_UNIX
            if local:
                handshake.require_same_user(connection)
            greeting = handshake.answer(connection, self._roster.secret, self._rank)
            wanted = self._wanted.get(await asyncio.wait_for(greeting, _GREETING_PATIENCE))
            if wanted is None:
                return
            if local:
                link: Link = shm.ShmLink(
                    wanted.peer, connection, await handshake.accept_memory(connection), False
                )
            else:
                source = connection.getpeername()[0].removeprefix("::ffff:")
                link = TcpLink(wanted.peer, connection, f"TCP from {source}")
                await wanted.memory_tried.wait()
            await self._settle(wanted, link, _DIALLED_IN)

    async def _greet(self, connection: socket.socket, wanted: _Wanted) -> None:
        await handshake.greet(connection, self._roster.secret, self._rank, wanted.peer, wanted.channel)

    async def _settle(self, wanted: _Wanted, link: Link, way: str) -> None:
        if wanted.link:
            return
        if self._rank < wanted.peer:
            handshake.confirm(link.connection)
        else:
            await handshake.confirmation(link.connection)
        wanted.link = link
        self._chosen.add(link.connection)
        wanted.found.set()
        _known_ways[self._roster.cards[wanted.peer].process] = way

    @contextlib.contextmanager
    def _attempt(self, connection: socket.socket) -> Iterator[socket.socket]:
        """Closes `connection` at the end, unless it has become a link."""
        connection.setblocking(False)
        try:
            yield connection
        finally:
            if connection not in self._chosen:
                connection.close()

    def _unreachable(self, wanted: _Wanted) -> UnreachableError:
        own, peer = self._own, self._roster.cards[wanted.peer]
        outcomes = wanted.attempts | dict.fromkeys(wanted.stalled, _STALLED)
        tried = ", ".join(f"{target} ({outcome})" for target, outcome in outcomes.items())
        return UnreachableError(
            f"rankup: rank {own.rank} ({own.host}) and rank {peer.rank} ({peer.host}) cannot connect to each "
            f"other in either direction; rank {own.rank} tried {tried or 'nothing, for want of an address'}"
        )


def _connect_through_relay(pair: str, timeout: float) -> Future[socket.socket]:
    """The relay's client blocks, so it gets a thread: one that nobody waits for if a direct link wins."""
    result: Future[socket.socket] = Future()
    result.set_running_or_notify_cancel()

    def connect() -> None:
        try:
            result.set_result(relay.connect(pair, timeout))
        except Exception as error:
            result.set_exception(ConnectionError(str(error)))

    threading.Thread(target=connect, name="rankup-relay", daemon=True).start()
    return result
