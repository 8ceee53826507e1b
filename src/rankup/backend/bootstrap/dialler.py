"""Finds a link to a peer, by trying every way and keeping the first that works.

Each side tries shared memory before anything else. Then both dial, since a firewall may pass one direction
only; it may drop packets in silence, so no attempt waits for another to fail, and the better ways merely get
a head start. The process with the lower name confirms the first connection that passes the handshake, and
the rest are closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import secrets
import socket
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankup.backend.bootstrap import addresses, handshake
from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.errors import UnreachableError
from rankup.backend.multiplexer import Multiplexer
from rankup.backend.transport import shm
from rankup.backend.transport.link import PeerLink
from rankup.backend.transport.tcp import TcpLink, avoid_pacing
from rankup.control import relay

SHARED = 0
"""The channel of the link that goes to the multiplexer. Any other number stands for a group."""

# Shared memory that a rank writes to, for all its shared links and for each group's own.
_SHARED_MEMORY, _GROUP_MEMORY = 512 * 1024, 2048 * 1024
# With smaller slots a message spends its time in thread switches, so links to a few neighbours get these.
_FEW_NEIGHBOURS, _ROOMY_SLOT = 3, 128 * 1024
_MOST_NEIGHBOURS = 16  # On a larger host, a rank has links to only some of the others.

_HEAD_START = 0.1
_RELAY_AFTER = 1.5
_REDIAL_AFTER = 1.0
_GREETING_PATIENCE = 10.0
_RELAYED, _UNIX = "relay", "a Unix socket"
_STALLED = "connected, but large packets got no answer"

# How each host was reached before, so that later links do not wait for the other ways again.
_known_ways: dict[str, str] = {}


class DialRoute(NamedTuple):
    own: RankEndpoint
    peer: RankEndpoint
    interfaces: tuple[str, ...]
    neighbours: int  # How many others of the group are on this host.


@dataclass
class _Wanted:
    """One link that is being looked for."""

    route: DialRoute
    channel: int
    found: asyncio.Future[PeerLink]
    waiters: int = 0
    tasks: list[asyncio.Task[None]] = field(default_factory=list)
    attempts: dict[str, str] = field(default_factory=dict)
    # A peer that gives up first resets and refuses, which must not hide why both waited.
    stalled: set[str] = field(default_factory=set)


class Dialler:
    """Listens and dials, in a thread of its own."""

    def __init__(self, multiplexer: Multiplexer) -> None:
        self._multiplexer = multiplexer
        self._listeners = [avoid_pacing(_listen_on_tcp())]
        self.port: int = self._listeners[0].getsockname()[1]
        self.doorbell = ""
        with contextlib.suppress(OSError):
            name = f"rankup-{secrets.token_hex(16)}"
            self._listeners.append(socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=4096))
            self.doorbell = name
        self._wanted: dict[tuple[str, int], _Wanted] = {}
        self._links: dict[tuple[str, int], PeerLink] = {}
        self._unclaimed: set[PeerLink] = set()
        self._chosen: set[socket.socket] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._serve, name="rankup-dialler", daemon=True)
        self._thread.start()

    def connect(self, route: DialRoute, channel: int, patience: float) -> Future[PeerLink]:
        return asyncio.run_coroutine_threadsafe(self._find(route, channel, patience), self._loop)

    def relays_to(self, peer: RankEndpoint) -> bool:
        return _known_ways.get(peer.network) == _RELAYED

    def forget(self, channel: int) -> None:
        """The group needs no more links."""

        def drop() -> None:
            for key in [key for key in self._links if key[1] == channel]:
                if (link := self._links.pop(key)) in self._unclaimed:
                    self._unclaimed.remove(link)
                    link.close()

        self._loop.call_soon_threadsafe(drop)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join(_GREETING_PATIENCE)

    def close_sockets(self) -> None:
        for listener in self._listeners:
            listener.close()
        for link in list(self._unclaimed):
            link.close()

    def _serve(self) -> None:
        for listener in self._listeners:
            self._spawn(self._listen(listener))
        self._loop.run_forever()
        while tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self.close_sockets()
        self._loop.close()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _link(self, process: str, channel: int) -> PeerLink | None:
        return (
            self._multiplexer.link_to(process) if channel == SHARED else self._links.get((process, channel))
        )

    async def _find(self, route: DialRoute, channel: int, patience: float) -> PeerLink:
        key = route.peer.process, channel
        if (link := self._link(*key)) is None:
            # Several groups may wait for one shared link.
            if (wanted := self._wanted.get(key)) is None:
                wanted = self._wanted[key] = _Wanted(route, channel, self._loop.create_future())
                wanted.tasks.append(self._spawn(self._search(wanted)))
            wanted.waiters += 1
            try:
                await asyncio.wait([wanted.found], timeout=patience)
            finally:
                wanted.waiters -= 1
                if not wanted.waiters:
                    del self._wanted[key]
                    # A cancelled task holds its frames, and with them the memory of an offer that lost.
                    while wanted.tasks:
                        wanted.tasks.pop().cancel()
            if not wanted.found.done():
                raise _unreachable(route, wanted)
            link = wanted.found.result()
        self._unclaimed.discard(link)
        return link

    async def _search(self, wanted: _Wanted) -> None:
        own, peer, interfaces, _ = wanted.route
        waits = own.process > peer.process
        if own.doorbell and peer.doorbell:
            # A rank that does not decide waits for a moment, or both would allocate the memory.
            await asyncio.sleep(_HEAD_START / 4 * (waits and own.network == peer.network))
            await self._share_memory(wanted)
        if wanted.found.done():
            return
        known = _known_ways.get(peer.network)
        for index, address in enumerate(addresses.candidates(own, peer, interfaces)):
            delay = 0.0 if known in (address, _RELAYED) else _HEAD_START * (2 * bool(index) + waits)
            wanted.tasks.append(self._spawn(self._dial(wanted, address, delay)))
        if relay.available():
            # Even then a direct link keeps a head start: the relay may have won only because a rank was slow.
            delay = _HEAD_START / 2 if known == _RELAYED else _RELAY_AFTER
            wanted.tasks.append(self._spawn(self._use_relay(wanted, delay)))

    async def _share_memory(self, wanted: _Wanted) -> None:
        own, peer, _, neighbours = wanted.route
        with _given_up(), self._attempt(socket.socket(socket.AF_UNIX)) as connection:
            connection.connect(f"\0{peer.doorbell}")
            handshake.require_same_user(connection)
            await self._greet(connection, wanted)
            if wanted.channel == SHARED and not (own.has_core and peer.has_core):
                # Only the core's engine can use shared memory.
                await handshake.offer_no_memory(connection)
                await self._settle(peer.process, SHARED, TcpLink(-1, connection, _UNIX))
                return
            budget = _SHARED_MEMORY if wanted.channel == SHARED else _GROUP_MEMORY
            slot = shm.slot_size(budget, min(neighbours, _MOST_NEIGHBOURS))
            slot = max(slot, _ROOMY_SLOT) if neighbours <= _FEW_NEIGHBOURS else slot
            memory = await handshake.offer_memory(connection, slot)
            await self._settle(peer.process, wanted.channel, shm.ShmLink(-1, connection, memory, first=True))

    async def _dial(self, wanted: _Wanted, address: str, delay: float) -> None:
        peer = wanted.route.peer
        family, name = (socket.AF_INET6, f"[{address}]") if ":" in address else (socket.AF_INET, address)
        target = f"{name}:{peer.port}"
        await asyncio.sleep(delay)
        while not wanted.found.done():
            connected_at = math.inf
            try:
                with self._attempt(avoid_pacing(socket.socket(family))) as connection:
                    wanted.attempts[target] = "no answer"
                    await self._loop.sock_connect(connection, (address, peer.port))
                    wanted.attempts[target], connected_at = _STALLED, self._loop.time()
                    await self._greet(connection, wanted)
                    _known_ways[peer.network] = address
                    await self._settle(
                        peer.process, wanted.channel, TcpLink(-1, connection, f"TCP to {target}")
                    )
            except OSError as error:
                wanted.attempts[target] = os.strerror(error.errno) if error.errno else str(error)
                if self._loop.time() - connected_at > _REDIAL_AFTER:
                    wanted.stalled.add(target)
            await asyncio.sleep(_REDIAL_AFTER)

    async def _use_relay(self, wanted: _Wanted, delay: float) -> None:
        own, peer = wanted.route.own, wanted.route.peer
        low, high = sorted((own.process, peer.process))
        await asyncio.sleep(delay)
        while not wanted.found.done():
            wanted.attempts["the relay"] = "no answer"
            try:
                with self._attempt(await relay.connect(f"{low}/{high}/{wanted.channel}")) as connection:
                    if own.process == low:
                        await self._greet(connection, wanted)
                    else:
                        await handshake.answer(connection, own.secret, own.process)
                    link = TcpLink(-1, connection, "TCP through the relay")
                    if await self._settle(peer.process, wanted.channel, link) and own.network != peer.network:
                        _known_ways[peer.network] = _RELAYED
            except OSError as error:
                wanted.attempts["the relay"] = str(error)
            await asyncio.sleep(_REDIAL_AFTER)

    async def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError:  # Out of descriptors, until the strangers that hold them are dropped.
                await asyncio.sleep(_HEAD_START)
            else:
                self._spawn(self._admit(connection))

    async def _admit(self, connection: socket.socket) -> None:
        with _given_up(), self._attempt(connection):
            local = connection.family == socket.AF_UNIX
            if local:
                handshake.require_same_user(connection)
            greeting = handshake.answer(connection, self._multiplexer.secret, self._multiplexer.process)
            # A peer on this host is no stranger, and may be slow: dropping it would cost the shared memory.
            process, channel = await asyncio.wait_for(greeting, None if local else _GREETING_PATIENCE)
            if local:
                memory = await handshake.accept_memory(connection)
                link = shm.ShmLink(-1, connection, memory, first=False) if memory else None
                await self._settle(process, channel, link or TcpLink(-1, connection, _UNIX))
            else:
                source = connection.getpeername()[0].removeprefix("::ffff:")
                await self._settle(process, channel, TcpLink(-1, connection, f"TCP from {source}"))

    async def _greet(self, connection: socket.socket, wanted: _Wanted) -> None:
        own, peer = wanted.route.own, wanted.route.peer
        await handshake.greet(connection, peer.secret, own.process, peer.process, wanted.channel)

    async def _settle(self, process: str, channel: int, link: TcpLink | shm.ShmLink) -> bool:
        """Whether `link` is the one."""
        if self._link(process, channel):
            return False
        if self._multiplexer.process < process:
            handshake.confirm(link.connection)
        else:
            await handshake.confirmation(link.connection)
        self._chosen.add(link.connection)
        if channel == SHARED:
            self._multiplexer.add(process, link)
        else:
            self._links[process, channel] = link
            self._unclaimed.add(link)
        if (wanted := self._wanted.get((process, channel))) and not wanted.found.done():
            wanted.found.set_result(link)
        return True

    @contextlib.contextmanager
    def _attempt(self, connection: socket.socket) -> Iterator[socket.socket]:
        """Closes `connection` at the end, unless it has become a link."""
        connection.setblocking(False)
        try:
            yield connection
        finally:
            if connection in self._chosen:
                self._chosen.remove(connection)
            else:
                connection.close()


@contextlib.contextmanager
def _given_up() -> Iterator[None]:
    """asyncio leaves a failure in a cycle, whose frames would keep the offered memory until a collection."""
    try:
        yield
    except (OSError, asyncio.TimeoutError) as error:
        error.__traceback__ = None


def _listen_on_tcp() -> socket.socket:
    with contextlib.suppress(OSError, ValueError):
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=4096, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=4096)


def _unreachable(route: DialRoute, wanted: _Wanted) -> UnreachableError:
    own, peer = route.own, route.peer
    outcomes = wanted.attempts | dict.fromkeys(wanted.stalled, _STALLED)
    tried = ", ".join(f"{target} ({outcome})" for target, outcome in outcomes.items())
    return UnreachableError(
        f"rankup: rank {own.rank} ({own.host}) and rank {peer.rank} ({peer.host}) cannot connect to each "
        f"other in either direction; rank {own.rank} tried {tried or 'nothing, for want of an address'}"
    )
