"""Watches the ranks that Ray has started on one host, for an agent that may be on another.

A worker starts it, with the socket on which the ranks call. It ends with its connection to the agent.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback

from msgspec.structs import replace

from rankup.agent import satellites, secrets
from rankup.agent.directory import Logs
from rankup.agent.monitor import Launch, RankMonitor
from rankup.agent.output import Output
from rankup.agent.save_wait import SaveWait
from rankup.agent.tasks import Tasks
from rankup.control import framing, handshake
from rankup.control.channel import BROKEN, Channel
from rankup.control.rendezvous import own_addresses
from rankup.host.processes import descendants, send_signal
from rankup.inprocess.protocol import RAY_KEY_VARIABLE, RAY_VARIABLE
from rankup.job.events import BlindSpot, Failed, Heartbeat, NodeEvent
from rankup.job.saving import SAVE_LIMIT
from rankup.job.spec import Node

# The ranks wait for this, and so it is less than they would.
_DIAL_TIME = 5.0
_AGENT_IS_GONE = 900.0


class Satellite:
    def __init__(self, channel: Channel, listener: socket.socket) -> None:
        self._channel, self._logs, self._tasks = channel, Logs(None), Tasks(self._on_error)
        self._monitor = RankMonitor(self._logs, Output(), self._tell, self._on_error, listener=listener)
        self._saves = SaveWait(self._processes, self._monitor.roster.all, time.monotonic)

    async def serve(self) -> None:
        self._monitor.start(Launch(Node(socket.gethostname()), 0, "somewhere"))
        self._tasks.spawn(self._saves.survey())
        self._tasks.spawn(self._logs.nccl.keep_trimmed())
        try:
            with contextlib.suppress(*BROKEN):
                while True:
                    order = await asyncio.wait_for(self._channel.expect(satellites.ORDERS), _AGENT_IS_GONE)
                    self._tasks.spawn(self._carry_out(order))
        finally:
            self._monitor.close()
            self._tasks.cancel()
            self._logs.close()

    async def _carry_out(self, order: satellites.SatelliteOrder) -> None:
        monitor = self._monitor
        if isinstance(order, satellites.AskHeartbeats):
            monitor.beat(order.patience)
            self._send(satellites.RanksSeen(monitor.last_seen()))
        elif isinstance(order, satellites.AskSnapshots):
            ranks = await monitor.snapshots()
            logs = await monitor.nccl_excerpts(self._processes())
            self._send(secrets.scrubbed(satellites.SnapshotsTaken(order.number, ranks, logs)))
        else:
            deadline = time.monotonic() + SAVE_LIMIT

            async def is_over() -> bool:
                return time.monotonic() > deadline

            await self._saves.finish((), is_over, by_stacks=True)
            for rank in monitor.roster.alive():
                if rank.world == order.world:
                    rank.note_signal_from_the_job(signal.SIGKILL)
                    send_signal([rank.pid], signal.SIGKILL)

    def _processes(self) -> list[int]:
        ranks = [rank.pid for rank in self._monitor.roster.alive()]
        return [pid for rank in ranks for pid in (rank, *descendants(rank))]

    def _tell(self, event: NodeEvent) -> None:
        if isinstance(event, Heartbeat):
            self._send(replace(event, ray_hosts=dict.fromkeys(event.completed, socket.gethostname())))
        elif isinstance(event, (Failed, BlindSpot)):
            self._send(secrets.scrubbed(event))

    def _on_error(self, error: Exception) -> None:
        self._send(satellites.SatelliteFault(secrets.scrub("".join(traceback.format_exception(error)))))

    def _send(self, news: satellites.SatelliteNews) -> None:
        self._channel.send(satellites.NEWS, news)


def _routes(host: str, addresses: list[str]) -> list[str]:
    """Another host may have docker0's address too. Here that port would be some other program's."""
    if host == socket.gethostname():
        return ["127.0.0.1", *addresses]
    return list(set(addresses).difference(own_addresses()))


async def _dial(addresses: list[str], port: int) -> Channel | None:
    """Nothing says which of the agent's addresses can be reached from here."""

    async def dial(address: str) -> Channel:
        channel = Channel(*await asyncio.open_connection(address, port))
        try:
            await channel.reader.readexactly(len(framing.NODE_0_ANSWER))
            await handshake.greet_node_0(channel, os.environ[RAY_KEY_VARIABLE])
        except BaseException:
            channel.close()
            raise
        return channel

    tasks = [asyncio.create_task(dial(address)) for address in addresses]
    try:
        for task in asyncio.as_completed(tasks, timeout=_DIAL_TIME):
            with contextlib.suppress(*BROKEN, handshake.HandshakeError):
                return await task
        return None
    finally:
        for each in tasks:
            if each.done() and not each.cancelled():
                each.exception()
            each.cancel()


async def main(listener: socket.socket) -> None:
    agent = json.loads(os.environ[RAY_VARIABLE])
    if not (channel := await _dial(_routes(agent["host"], agent["addresses"]), agent["port"])):
        where = f"port {agent['port']} of {agent['host']}"
        sys.exit(f"rankup: the ranks on {socket.gethostname()} run unwatched: {where} does not answer")
    # It was the worker's, and Ray reads that until every writer has closed it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    await Satellite(channel, listener).serve()


if __name__ == "__main__":
    asyncio.run(main(socket.socket(fileno=int(sys.argv[1]))))
