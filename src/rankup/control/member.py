"""The dialling side of the rendezvous."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from rankup import records
from rankup.causes import Facts, advise
from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.cluster import Cluster, ClusterError, Loop
from rankup.control.handshake import Hello, Refused, greet_leader
from rankup.control.leader import Welcome
from rankup.report import Finding

_CONNECT_TIMEOUT = 3.0
_ANSWER_TIMEOUT = 2.0
_SAME_SCRIPT_PATIENCE = 3.0
_FIRST_REMINDER = 3.0
# The leader gives up at the same moment as its member, and knows who is missing.
_LEADER_GRACE = 5.0


@dataclass(frozen=True)
class Miss:
    """Why a port did not lead to this job's leader. `what` follows the port's name in a sentence."""

    cause: str
    what: str


YOURSELF = Miss("launch-config", "is this node's own")


def spare_ports(port: int) -> list[int]:
    """Where a leader goes when `port` is taken: below the kernel's range, in which NCCL's listeners are."""
    return [20000 + (port * 7 + attempt * 997) % 9000 for attempt in range(1, 4)]


async def knock(host: str, port: int, hello: Hello) -> Channel | Miss:
    """Try once to get on the roster of the leader at `host` and `port`."""
    try:
        opening = asyncio.open_connection(host, port, happy_eyeballs_delay=0.25)
        channel = Channel(*await asyncio.wait_for(opening, _CONNECT_TIMEOUT))
    except (socket.gaierror, UnicodeError):
        return Miss("hostname-unresolved", "has a name that does not resolve")
    except asyncio.TimeoutError:
        return Miss(
            "master-unreachable", "does not answer: a firewall drops the packets, or the host is down"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else "Connection refused"
        return Miss("master-unreachable", f"is not listening ({reason})")
    try:
        miss = await _introduce(channel, hello)
    except Refused as refusal:
        miss = Miss("launch-config", f"belongs to a node that {refusal}")
    except BROKEN:
        miss = Miss("port-in-use", "belongs to a program that is not rankup")
    if miss:
        channel.close()
    return miss or channel


async def _introduce(channel: Channel, hello: Hello) -> Miss | None:
    # A dial to a local port that nobody has can be given that very port as its own.
    if channel.writer.get_extra_info("sockname") == channel.writer.get_extra_info("peername"):
        return Miss("master-unreachable", "is not listening")
    channel.writer.write(framing.CONTROL_OPENING)
    answer = await asyncio.wait_for(channel.reader.readexactly(len(framing.LEADER_ANSWER)), _ANSWER_TIMEOUT)
    if answer == framing.CONTROL_NONCE:
        return Miss(
            "port-in-use",
            "is a running torch store: the master was started with plain torchrun, another job has the "
            "port, or this job started with another node in this one's place",
        )
    if answer != framing.LEADER_ANSWER:
        raise framing.WireError("not a leader")
    await asyncio.wait_for(greet_leader(channel), 10)
    channel.send("hello", hello)
    kind, body = await asyncio.wait_for(channel.receive(), 10)
    if kind == "failed":
        raise ClusterError(records.decode(Finding, body))
    if kind == "admitted":
        return None
    return YOURSELF if kind == "yourself" else Miss("port-in-use", "belongs to another rankup job")


class Member:
    def __init__(self, loop: Loop, hello: Hello, say: Callable[[str], None]) -> None:
        self._loop, self._hello, self._say = loop, hello, say
        self._started = time.monotonic()

    async def join(self) -> Cluster:
        """Dial until the leader answers, then wait for the other nodes."""
        spec, reminder, said = self._hello.spec, _FIRST_REMINDER, None
        while True:
            port, answer = await self.find_leader()
            if isinstance(answer, Channel):
                return await self.wait_for_cluster(answer, port)
            waited = time.monotonic() - self._started
            if waited > spec.join_timeout:
                raise ClusterError(
                    self._blame_master(answer.cause, f"After {waited:.0f} s, the", answer.what)
                )
            if waited > reminder or said not in (None, answer):
                reminder, said = min(reminder * 3, reminder + 120), answer
                self._say(f"waiting for node 0: the master at {spec.endpoint} {answer.what}")
            await asyncio.sleep(min(0.05 + waited / 20, 1.0))

    async def find_leader(self) -> tuple[int, Channel | Miss]:
        """Knock at the master port and, if a stranger has it, where the leader would have moved."""
        spec, waited = self._hello.spec, time.monotonic() - self._started
        hello = replace(
            self._hello,
            spec=replace(spec, join_timeout=max(spec.join_timeout - waited, 0.0)),
            any_script=waited > min(_SAME_SCRIPT_PATIENCE, spec.join_timeout / 2),
        )
        first = await knock(spec.master_addr, spec.master_port, hello)
        if isinstance(first, Miss) and first.cause in ("port-in-use", "launch-config") and first != YOURSELF:
            for port in spare_ports(spec.master_port):
                answer = await knock(spec.master_addr, port, hello)
                if isinstance(answer, Channel):
                    return port, answer
        return spec.master_port, first

    async def wait_for_cluster(self, channel: Channel, port: int) -> Cluster:
        deadline = self._started + self._hello.spec.join_timeout + _LEADER_GRACE
        index = 0
        with contextlib.suppress(*BROKEN):
            while True:
                kind, body = await asyncio.wait_for(channel.receive(), max(deadline - time.monotonic(), 5))
                if kind == "note":
                    self._say(records.decode(str, body))
                elif kind == "seat":
                    index = records.decode(int, body)
                elif kind == "failed":
                    channel.close()
                    raise ClusterError(records.decode(Finding, body))
                elif kind == "welcome":
                    return self._form_cluster(records.decode(Welcome, body), index, channel, port)
        channel.close()
        raise ClusterError(self._blame_master("master-unreachable", "The", "left during the rendezvous"))

    def _form_cluster(self, welcome: Welcome, index: int, channel: Channel, port: int) -> Cluster:
        if (
            not 0 < index < len(welcome.nodes)
            or not welcome.relay_key.isalnum()
            or not 0 < welcome.control_port < 65536
        ):
            raise framing.WireError("a welcome makes no sense")
        address = (channel.peer, port)
        cluster = Cluster(
            self._loop, index, welcome.nodes, address, welcome.relay_key, welcome.findings, late=welcome.late
        )
        cluster.attach(0, channel)
        cluster.keep_connected(welcome.control_port)
        return cluster

    def _blame_master(self, cause: str, opening: str, what: str) -> Finding:
        spec = self._hello.spec
        return Finding(
            cause,
            "certain",
            f"{opening} master at {spec.endpoint} {what}.",
            ranks=tuple(range(spec.nproc)) if spec.node_rank else (),
            hosts=(spec.master_addr,),
            remedies=advise(cause, Facts(port=spec.master_port)),
        )
