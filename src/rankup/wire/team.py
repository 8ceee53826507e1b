"""The nodes of a job after the roll call: a blocking interface over a star of connections."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from rankup import records
from rankup.causes import advise
from rankup.report import Finding
from rankup.wire import relay
from rankup.wire.channel import BROKEN, Channel, frame
from rankup.wire.layout import Node, join_address
from rankup.wire.port import OnePort

T = TypeVar("T")
HEARTBEAT = 0.5
# The kinds of `Message` that the team makes itself.
JOINED, LEFT = "joined", "left"


class TeamError(Exception):
    """The nodes cannot go on together. Every node that can be told gets the same finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding


class Message(NamedTuple):
    sender: int
    kind: str
    body: Any


class Loop:
    """An event loop on a thread of its own, so that connections stay alive whatever the caller does."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # A full descriptor table makes asyncio log and retry; that is not for the job's terminal.
        self._loop.set_exception_handler(lambda *_: None)
        self._thread = threading.Thread(target=self._loop.run_forever, name="rankup-wire", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def close(self) -> None:
        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            if others:
                await asyncio.wait(others, timeout=1)

        self.run(cancel_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Team:
    """Node 0 leads. Every node must call `gather`, `broadcast` and `all_gather` in the same order.

    Values are JSON data or dataclasses, and arrive as JSON data from another machine:
    read them with `records.decode`.
    """

    def __init__(
        self,
        loop: Loop,
        index: int,
        nodes: Sequence[Node],
        address: tuple[str, int],
        relay_key: str,
        findings: Sequence[Finding] = (),
        port: OnePort | None = None,
        late: bool = False,
    ) -> None:
        self.index, self.nodes = index, list(nodes)
        # The leader's port, as this node reaches it.
        self.address = address
        # What the roll call repaired on its way.
        self.findings = tuple(findings)
        # Whether this node joined an elastic job that was already running.
        self.late = late
        # Everything that is not part of a gather or a broadcast. Callers may add events of their own.
        self.inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._loop, self._port, self._relay_key = loop, port, relay_key
        self._channels: dict[int, Channel] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._values: defaultdict[int, deque[Any]] = defaultdict(deque)
        self._gone: set[int] = set()
        self._failure: Finding | None = None
        self._changed = threading.Condition()

    @property
    def size(self) -> int:
        return len(self.nodes)

    @property
    def leads(self) -> bool:
        return self.index == 0

    def gather(self, value: Any, timeout: float) -> list[Any] | None:
        """Every node's value, on the leader; None elsewhere."""
        if not self.leads:
            self.send("value", value, to=[0])
            return None
        return [records.encode(value), *self._take(range(1, self.size), timeout)]

    def broadcast(self, value: Any, timeout: float) -> Any:
        """The leader's value, on every node."""
        if not self.leads:
            # The leader may spend the same timeout on a gather first, and knows better who is late.
            return self._take([0], timeout + 5)[0]
        self.send("value", value, to=range(1, self.size))
        return records.encode(value)

    def all_gather(self, value: Any, timeout: float) -> list[Any]:
        return records.decode(list[Any], self.broadcast(self.gather(value, timeout), timeout))

    def send(self, kind: str, body: Any = None, to: Iterable[int] | None = None) -> None:
        """Put a message in the inbox of the nodes `to`; by default all, which only the leader can reach."""
        targets = list(range(self.size) if to is None else to)
        if self.index in targets:
            self.inbox.put(Message(self.index, kind, records.encode(body)))
        data = frame(kind, body)

        def write() -> None:
            for target in targets:
                if channel := self._channels.get(target):
                    channel.send_frame(data)

        self._on_loop(write)

    def abort(self, finding: Finding) -> TeamError:
        """Make every node's gathers and broadcasts fail with `finding`. Returns the error to raise here."""
        self.send("abort", finding, to=list(self._channels))
        return TeamError(finding)

    def silence(self, node: int) -> float:
        """Seconds since `node` was last heard; a live one speaks every `HEARTBEAT`."""
        channel = self._channels.get(node)
        return time.monotonic() - channel.heard_at if channel else 0.0

    def own_addresses(self) -> set[str]:
        """This node's ends of its connections."""
        return {channel.own_address for channel in list(self._channels.values())}

    def route_store(self, port: int) -> None:
        """On the leader: pass torch store connections to the one port on to this local port."""
        if self._port:
            self._port.store_port = port

    def release_port(self) -> None:
        """On the leader: stop listening, so that torch's store can have the port."""
        if self._port:
            self._on_loop(self._port.release)

    def relay_env(self) -> dict[str, str]:
        """The environment with which our backend relays through the one port."""
        return {relay.VARIABLE: f"{self._relay_key}@{join_address(*self.address)}"} if self._relay_key else {}

    def close(self) -> None:
        async def hang_up() -> None:
            # Closing with unread data resets the connection, and the last message could be lost.
            for channel in self._channels.values():
                with contextlib.suppress(OSError):
                    channel.writer.write_eof()
            deadline = time.monotonic() + 1
            while len(self._gone) < len(self._channels) and time.monotonic() < deadline:
                await asyncio.sleep(0.005)
            for channel in self._channels.values():
                channel.writer.transport.abort()

        self.release_port()
        self._on_loop(self._stop_heartbeat)
        self._loop.run(hang_up())
        self._loop.close()

    def __enter__(self) -> Team:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def attach(self, node: int, channel: Channel) -> None:
        """Start talking to `node`. For the roll call, on the loop's thread."""
        if not self._tasks:
            self._tasks.append(asyncio.create_task(self._beat()))
        channel.heard_at = time.monotonic()
        self._channels[node] = channel
        self._tasks.append(asyncio.create_task(self._read(node, channel)))

    def present(self) -> int:
        return self.size - len(self._gone)

    def _on_loop(self, action: Callable[[], None]) -> None:
        async def act() -> None:
            action()

        self._loop.run(act())

    def _stop_heartbeat(self) -> None:
        if self._tasks:
            self._tasks[0].cancel()

    async def _beat(self) -> None:
        beat = frame("beat")
        while True:
            await asyncio.sleep(HEARTBEAT)
            for channel in self._channels.values():
                channel.send_frame(beat)

    async def _read(self, node: int, channel: Channel) -> None:
        with contextlib.suppress(*BROKEN):
            while True:
                kind, body = await channel.receive()
                if kind in ("value", "abort"):
                    with self._changed:
                        if kind == "value":
                            self._values[node].append(body)
                        else:
                            self._failure = self._failure or records.decode(Finding, body)
                        self._changed.notify_all()
                elif kind not in ("beat", JOINED, LEFT):
                    self.inbox.put(Message(node, kind, body))
        channel.close()
        with self._changed:
            self._gone.add(node)
            self._changed.notify_all()
        self.inbox.put(Message(node, LEFT, None))

    def _take(self, senders: Sequence[int], timeout: float) -> list[Any]:
        def owing() -> list[int]:
            return [sender for sender in senders if not self._values[sender]]

        with self._changed:
            self._changed.wait_for(
                lambda: not owing() or self._failure or self._gone.intersection(owing()), timeout
            )
            if not (late := owing()):
                return [self._values[sender].popleft() for sender in senders]
            failure, gone = self._failure, sorted(self._gone.intersection(late))
        if gone:
            raise self.abort(failure or self.blame("peer-exited", gone, "left before the job started."))
        raise self.abort(
            failure or self.blame("peer-unreachable", late, f"gave no answer in {timeout:.0f} s.")
        )

    def blame(self, cause: str, nodes: Sequence[int], what_happened: str) -> Finding:
        """A finding whose summary is the names of `nodes` and then `what_happened`."""
        hosts = tuple(dict.fromkeys(self.nodes[node].hostname for node in nodes))
        names = ", ".join(hosts[:4]) + f" and {len(hosts) - 4} more" * (len(hosts) > 4)
        ranks = tuple(rank for node in nodes for rank in self.nodes[node].ranks)
        return Finding(cause, "certain", f"{names} {what_happened}", ranks, hosts, remedies=advise(cause))
