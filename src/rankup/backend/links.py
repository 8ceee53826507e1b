"""A group's links for collectives, each made when its two ranks first need it.

Two processes first get the connection that all their groups share. Over it each rank votes on whether the
group gets a connection of its own, which is quicker. If either has no socket to spare, it gets a `Lane`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import resource
import struct
import time
import weakref
from concurrent.futures import Future, wait

from rankup.backend.bootstrap.dialler import SHARED, Dialler, DialRoute
from rankup.backend.bootstrap.rendezvous import AddressBook
from rankup.backend.errors import AbortedError, UnreachableError
from rankup.backend.frames import FrameKind
from rankup.backend.health import Health
from rankup.backend.messenger import Messenger, PeerFrame
from rankup.backend.settings import BackendSettings, log
from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Watch
from rankup.backend.transport.lane import Bell, Lane
from rankup.backend.transport.link import LinkClosed, PeerLink

# In a job of more ranks than this, the large groups of a process have this many connections of their own.
FRUGAL_FROM, MOST_CONNECTIONS = 65, 48
_MOST_RELAYED = 4  # In any job, since each takes a socket in both nodes' gateways.
_WATCH_SECONDS = 0.1
_LAST_LINK_SECONDS = 2.0
_RANK = struct.Struct("!I")

_living: weakref.WeakValueDictionary[int, Links] = weakref.WeakValueDictionary()


class Links(dict[int, PeerLink]):
    """By rank in the group. Looking up a link that is not there makes it, and waits for it."""

    def __init__(
        self,
        messenger: Messenger,
        health: Health,
        dialler: Dialler | None,
        book: AddressBook,
        topology: Topology,
        settings: BackendSettings,
    ) -> None:
        self.patience = 0.0
        self.watch: Watch = lambda idle, awaited: None
        self.lanes: dict[int, Lane] = {}
        self._messenger, self._health, self._dialler = messenger, health, dialler
        self._endpoints, self._topology, self._settings = book.endpoints, topology, settings
        self._uses_core = book.uses_core
        self._channel = int(book.round, 16) | 1
        self._votes: dict[int, bool] = {}
        self._relayed: set[int] = set()
        self._found: dict[int, Future[PeerLink]] = {}
        self._dials: dict[tuple[int, int], Future[PeerLink]] = {}  # By peer and channel.
        self._bell: Bell | None = None
        messenger.dial = self._dial
        messenger.handlers[FrameKind.DIAL] = self._on_dial
        messenger.handlers[FrameKind.VOTE] = self._on_vote
        messenger.handlers[FrameKind.BYTES] = lambda frame: self._lane(frame).on_bytes(frame.payload)
        messenger.handlers[FrameKind.CREDIT] = lambda frame: self._lane(frame).on_credit(frame.number)
        messenger.on_closed.append(self._on_closed)
        health.on_fault.append(lambda fault: self._cancel_dials())
        _living[id(self)] = self

    def request(self, peer: int) -> Future[PeerLink]:
        self._messenger.multiplexer.call_soon(functools.partial(self._vote, peer))
        return self._found.setdefault(peer, Future())

    def __missing__(self, peer: int) -> PeerLink:
        found, since = self.request(peer), time.monotonic()
        while wait([found], _WATCH_SECONDS).not_done:
            now = time.monotonic()
            self.watch(now - since, [peer])
            # A peer may connect, send its part and leave, all before this side has the link.
            if now - self._health.gone.get(peer, now) > _LAST_LINK_SECONDS:
                raise LinkClosed(peer)
        link = self[peer] = found.result()
        if self._settings.debug:
            own, endpoint = self._endpoints[self._topology.rank], self._endpoints[peer]
            log(
                own.rank,
                self._health.group,
                f"rank {endpoint.rank} on {endpoint.host} via {link.description}",
            )
        return link

    def flush(self) -> None:
        """Wait until the lanes' bytes have left this process, which may end as soon as its part is done."""
        since = time.monotonic()
        for peer in list(self.lanes):
            while self._messenger.has_backlog(peer):
                time.sleep(0.0002)
                self.watch(time.monotonic() - since, [peer])

    def stop_dialling(self) -> None:
        dialler, self._dialler = self._dialler, None
        if dialler:
            self._cancel_dials()
            dialler.forget(self._channel)

    def close(self) -> None:
        _living.pop(id(self), None)
        for found in list(self._found.values()):
            if found.done():
                found.result().close()
        if self._bell:
            self._bell.close()

    def disown(self) -> None:
        """In a forked child, where another thread may have held a future's lock."""
        for link in self.values():
            link.close()
        _living.clear()

    def _cancel_dials(self) -> None:
        for dial in list(self._dials.values()):
            dial.cancel()

    def _dial(self, peer: int) -> None:
        self._connect(peer, SHARED)
        # A firewall may pass only the peer's call, and the relay needs both.
        if (step := self._topology.step(self._topology.rank, peer)) != peer:
            self._messenger.post(step, FrameKind.DIAL, peer, _RANK.pack(self._topology.rank))

    def _on_dial(self, frame: PeerFrame) -> None:
        rank, target, (caller,) = self._topology.rank, frame.number, _RANK.unpack(frame.payload)
        if not (0 <= target < len(self._endpoints) and caller < len(self._endpoints)) or caller == rank:
            raise ValueError("no such peer")
        if target == rank:
            self._messenger.reach(caller)
        else:
            self._messenger.post(self._topology.step(rank, target), FrameKind.DIAL, target, frame.payload)

    def _connect(self, peer: int, channel: int) -> None:
        if (dialler := self._dialler) is None:
            return
        _make_room_for_descriptors(len(self._dials))
        own, neighbours = self._endpoints[self._topology.rank], len(self._topology.host) - 1
        route = DialRoute(own, self._endpoints[peer], self._settings.interfaces, neighbours)
        dial = self._dials[peer, channel] = dialler.connect(route, channel, self.patience)
        dial.add_done_callback(functools.partial(self._on_dialled, peer, channel))

    def _on_dialled(self, peer: int, channel: int, dial: Future[PeerLink]) -> None:
        self._dials.pop((peer, channel), None)
        if dial.cancelled():
            return
        if (error := dial.exception()) is None:
            if channel != SHARED:
                link = dial.result()
                link.peer = peer
                self._found.setdefault(peer, Future()).set_result(
                    link.for_core() if self._uses_core else link
                )
        elif peer not in self._health.gone:
            failed = f"rankup: {self._health.names([self._topology.rank])} could not dial: {error!r}"
            self._health.fail(error if isinstance(error, UnreachableError) else AbortedError(failed))

    def _vote(self, peer: int) -> None:
        if peer in self._votes:
            return
        relayed = self._dialler is not None and self._dialler.relays_to(self._endpoints[peer])
        self._votes[peer] = vote = self._topology.is_small or _has_a_socket_to_spare(relayed)
        if relayed:
            self._relayed.add(peer)
        self._messenger.post(peer, FrameKind.VOTE, vote)

    def _on_vote(self, frame: PeerFrame) -> None:
        peer, post = frame.peer, self._messenger.post
        found = self._found.setdefault(peer, Future())
        if found.done():
            raise ValueError("a second vote")
        self._vote(peer)
        self._votes[peer] &= bool(frame.number)
        if self._votes[peer]:
            self._connect(peer, self._channel)
            return
        self._bell = self._bell or Bell()
        send, credit = (
            functools.partial(post, peer, FrameKind.BYTES, 0),
            functools.partial(post, peer, FrameKind.CREDIT),
        )
        self.lanes[peer] = Lane(peer, self._bell, send, credit)
        found.set_result(self.lanes[peer])

    def _lane(self, frame: PeerFrame) -> Lane:
        if frame.peer not in self.lanes:
            raise ValueError("no such lane")
        return self.lanes[frame.peer]

    def _on_closed(self, peer: int) -> None:
        if lane := self.lanes.get(peer):
            lane.close()
        if dial := self._dials.get((peer, SHARED)):
            dial.cancel()  # Another program may get its port.


def _has_a_socket_to_spare(relayed: bool) -> bool:
    groups = [links for reference in _living.valuerefs() if (links := reference()) is not None]
    large = [links for links in groups if not links._topology.is_small]
    if relayed and sum(links._votes[peer] for links in large for peer in links._relayed) >= _MOST_RELAYED:
        return False
    if max((len(links._endpoints) for links in groups), default=0) < FRUGAL_FROM:
        return True
    return sum(sum(links._votes.values()) for links in groups) < MOST_CONNECTIONS


def _make_room_for_descriptors(dials: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        # A dial tries several ways at once, and the peer does too.
        needed = len(os.listdir("/proc/self/fd")) + 8 * (dials + 1)
        if soft < 2 * needed:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * needed, hard), hard))
