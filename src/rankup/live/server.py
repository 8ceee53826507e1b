"""Answers `rankup status`. Node 0 has the job's state, so any other node passes the question on to it."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from rankup import records
from rankup.control.messages import Topic
from rankup.control.plane import ControlPlane
from rankup.job.nodes import NODE_0, Contact
from rankup.live import client
from rankup.live.status import JobStatus, RankStatus, RunIdentity

Located = Mapping[int, Sequence[RankStatus]]
# How long node 0 waits for the others, and they for it.
_NODES_TIME, _NODE_0_TIME = 0.6, 3.0


class AskRanks(msgspec.Struct, frozen=True, tag=True):
    number: int


class NodeRanks(msgspec.Struct, frozen=True, tag=True):
    number: int
    ranks: tuple[RankStatus, ...]


class AskStatus(msgspec.Struct, frozen=True, tag=True):
    pass


class WholeStatus(msgspec.Struct, frozen=True, tag=True):
    status: JobStatus


StatusMessage = AskRanks | NodeRanks | AskStatus | WholeStatus
STATUS = Topic[StatusMessage]("status", StatusMessage)


class StatusExchange:
    """Gets the whole job's status on any node. Those who ask at one time share one round of messages."""

    def __init__(
        self,
        plane: ControlPlane,
        own_ranks: Callable[[], tuple[RankStatus, ...]],
        describe: Callable[[Located], Awaitable[JobStatus]],
    ) -> None:
        self._plane, self._own_ranks, self._describe = plane, own_ranks, describe
        self._round: asyncio.Task[JobStatus] | None = None
        self._number = 0
        self._located: dict[int, Sequence[RankStatus]] = {}
        self._owing: set[int] = set()
        self._askers: set[int] = set()
        self._from_node_0: JobStatus | None = None
        self._answered = asyncio.Event()
        plane.listen(STATUS, self._hear)

    async def status(self) -> JobStatus:
        return await asyncio.shield(self._begin_round())

    def _begin_round(self) -> asyncio.Task[JobStatus]:
        if not self._round or self._round.done():
            self._round = asyncio.create_task(self._gather() if self._plane.is_node_0 else self._ask_node_0())
        return self._round

    async def _gather(self) -> JobStatus:
        self._number += 1
        self._located = {NODE_0: self._own_ranks()}
        await self._ask(AskRanks(self._number), _NODES_TIME)
        status = await self._describe(self._located)
        askers, self._askers = self._askers, set()
        self._plane.send(STATUS, WholeStatus(status), askers)
        return status

    async def _ask_node_0(self) -> JobStatus:
        self._from_node_0 = None
        await self._ask(AskStatus(), _NODE_0_TIME)
        if self._from_node_0:
            return self._from_node_0
        own = await self._describe({self._plane.here: self._own_ranks()})
        note = f"Node 0, {self._plane.nodes[NODE_0].hostname}, does not answer. This is one node's view."
        return replace(own, notes=(note, *own.notes))

    async def _ask(self, question: AskRanks | AskStatus, patience: float) -> None:
        """Nothing is sent to a node that is out of reach, where it would push out messages that matter."""
        self._owing = {node for node, link in self._plane.links.items() if link.contact is Contact.CONNECTED}
        if self._owing:
            self._answered.clear()
            self._plane.send(STATUS, question, self._owing)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answered.wait(), patience)

    def _hear(self, node: int, message: StatusMessage) -> None:
        # An error here would end the link. The asker is told that this node has not answered.
        with contextlib.suppress(Exception):
            if isinstance(message, AskRanks):
                self._plane.send(STATUS, NodeRanks(message.number, self._own_ranks()), [node])
            elif isinstance(message, AskStatus):
                self._askers.add(node)
                self._begin_round()
            elif isinstance(message, WholeStatus):
                self._from_node_0 = message.status
                self._answered.set()
            elif message.number == self._number:
                self._located[node] = message.ranks
                self._owing.discard(node)
                if not self._owing:
                    self._answered.set()


async def serve(
    identity: Callable[[], RunIdentity], status: Callable[[], Coroutine[Any, Any, JobStatus | None]]
) -> asyncio.AbstractServer:
    """`status` gives None once the job is over."""

    async def answer() -> JobStatus | str | None:
        try:
            return replace(found, run=identity()) if (found := await status()) else None
        except Exception as error:
            return f"the status could not be made: {error!r}"

    async def on_call(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            if not client.is_own_user(writer.get_extra_info("socket")):
                return
            writer.write(_line(identity()))
            while await reader.readline() and (reply := await answer()):
                writer.write(_line(reply))
                await writer.drain()

    return await asyncio.start_unix_server(on_call, client.new_address())


def _line(message: object) -> bytes:
    return json.dumps(records.encode(message), separators=(",", ":")).encode() + b"\n"
