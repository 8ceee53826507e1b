"""The agent's end of its satellites: one on each host where Ray has started ranks of the job."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from rankup.agent.rank_server import new_address
from rankup.agent.tasks import Tasks
from rankup.control import handshake, port
from rankup.control.channel import BROKEN, Channel
from rankup.control.messages import Topic
from rankup.control.rendezvous import own_addresses
from rankup.inprocess import protocol
from rankup.job.events import BlindSpot, Failed, Heartbeat, Tagged
from rankup.job.failures import Excerpt
from rankup.job.snapshots import RankSnapshot

_ANSWER_TIME = 5.0
# A satellite answers every beat. By this time Ray has given its host up too.
_SILENT_FOR_GOOD = 120.0


class AskHeartbeats(Tagged, frozen=True):
    patience: float


class AskSnapshots(Tagged, frozen=True):
    number: int


class KillWorld(Tagged, frozen=True):
    """Once its saves have finished. Ray then decides whether to start it again."""

    world: str


class RanksSeen(Tagged, frozen=True):
    """The answer to `AskHeartbeats`."""

    ranks: tuple[RankSnapshot, ...]


class SnapshotsTaken(Tagged, frozen=True):
    number: int
    ranks: tuple[RankSnapshot, ...]
    nccl_logs: tuple[Excerpt, ...]


class SatelliteFault(Tagged, frozen=True):
    traceback: str


SatelliteOrder = AskHeartbeats | AskSnapshots | KillWorld
SatelliteNews = Heartbeat | Failed | BlindSpot | RanksSeen | SnapshotsTaken | SatelliteFault
ORDERS = Topic[SatelliteOrder]("orders", SatelliteOrder)
NEWS = Topic[SatelliteNews]("news", SatelliteNews)


@dataclass(eq=False)
class _Link:
    channel: Channel
    ranks: tuple[RankSnapshot, ...] = ()
    taken: SnapshotsTaken | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Satellites:
    """No port is open until a process of the job calls `ray.init`."""

    def __init__(
        self,
        tell: Callable[[object, Heartbeat | Failed | BlindSpot], None],
        on_error: Callable[[Exception], object],
    ) -> None:
        """`tell` gets each event with its source."""
        self._tell, self._on_error, self._tasks = tell, on_error, Tasks(on_error)
        self._links: list[_Link] = []
        self._key, self._round = secrets.token_hex(16), 0
        self._variables: dict[str, str] = {}

    @property
    def are_expected(self) -> bool:
        return bool(self._variables)

    def variables(self) -> dict[str, str]:
        """For Ray's workers."""
        if not self._variables:
            listener = port.listen(0)
            self._tasks.spawn(self._listen(listener))
            agent = {
                "host": socket.gethostname(),
                "addresses": own_addresses(),
                "port": listener.getsockname()[1],
                "python": sys.executable,
            }
            self._variables = dict.fromkeys(protocol.RAY_WORKERS_VARIABLES, "") | {
                protocol.SOCKET_VARIABLE: new_address(),
                protocol.RAY_VARIABLE: json.dumps(agent),
                protocol.RAY_KEY_VARIABLE: self._key,
            }
        return self._variables

    def send(self, order: SatelliteOrder) -> None:
        for link in self._links:
            link.channel.send(ORDERS, order)

    def last_seen(self) -> tuple[RankSnapshot, ...]:
        return tuple(rank for link in self._links for rank in link.ranks)

    def nccl_excerpts(self) -> tuple[Excerpt, ...]:
        """As of the last snapshots."""
        return tuple(each for link in self._links if link.taken for each in link.taken.nccl_logs)

    async def snapshots(self) -> tuple[RankSnapshot, ...]:
        """The ranks of a host that does not answer are given as last seen."""
        self._round += 1
        for link in (links := list(self._links)):
            link.taken = None
            link.answered.clear()
        self.send(AskSnapshots(self._round))
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(link.answered.wait() for link in links)), _ANSWER_TIME)
        return tuple(
            rank
            for link in links
            for rank in (link.taken.ranks if link.taken else map(RankSnapshot.unanswered, link.ranks))
        )

    def close(self) -> None:
        self._tasks.cancel()

    async def _listen(self, listener: socket.socket) -> None:
        def on_call(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._tasks.spawn(self._serve(Channel(reader, writer)))

        with contextlib.closing(await asyncio.start_server(on_call, sock=listener)):
            await asyncio.Event().wait()

    async def _serve(self, channel: Channel) -> None:
        link = _Link(channel)
        with contextlib.closing(channel), contextlib.suppress(*BROKEN, handshake.HandshakeError):
            await asyncio.wait_for(handshake.greet_caller(channel, self._key), port.OPENING_TIMEOUT)
            self._links.append(link)
            try:
                while True:
                    self._hear(link, await asyncio.wait_for(channel.expect(NEWS), _SILENT_FOR_GOOD))
            finally:
                self._links.remove(link)
                link.answered.set()
                self._tell(link, Heartbeat())

    def _hear(self, link: _Link, news: SatelliteNews) -> None:
        if isinstance(news, RanksSeen):
            link.ranks = news.ranks
        elif isinstance(news, SnapshotsTaken):
            if news.number == self._round:
                link.taken = news
                link.answered.set()
        elif isinstance(news, SatelliteFault):
            self._on_error(RuntimeError(f"in a satellite:\n{news.traceback}"))
        else:
            self._tell(link, news)
