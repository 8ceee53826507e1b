"""The dialling side of the rendezvous."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from rankup.cause_id import CauseId
from rankup.causes import Facts, advise
from rankup.control import framing
from rankup.control.channel import BROKEN, Channel
from rankup.control.cluster import ClusterError
from rankup.control.handshake import HandshakeError, greet_node_0
from rankup.control.messages import (
    OPENING,
    REPLY,
    Admitted,
    Hello,
    NodeId,
    OtherJob,
    Rejected,
    StillWaiting,
    Welcome,
    Yourself,
)
from rankup.control.plane import ControlPlane
from rankup.job.nodes import NODE_0
from rankup.report import Finding, Remedy

_CONNECT_TIMEOUT = 3.0
_ANSWER_TIMEOUT = 2.0
# A node looks this long for the node 0 that fits it best.
_SEARCH_TIME = 3.0
_FIRST_REMINDER = 3.0
# Node 0 gives up at the same moment as its member, and knows who is missing.
_NODE_0_GRACE = 5.0
_JOIN_OR_MOVE = (
    "To join that job, start this node with its command, and in its allocation or with its RANKUP_TOKEN. "
    "To run another job, give that one another --master-port."
)


@dataclass(frozen=True)
class Miss:
    """Why a port did not lead to node 0. `what` follows the port's name in a sentence."""

    cause: str
    what: str
    # In place of the cause's usual advice.
    remedy: str = ""


YOURSELF = Miss(CauseId.LAUNCH_CONFIG, "is this node's own")


def spare_ports(port: int) -> list[int]:
    """Where node 0 goes when `port` is taken: below the kernel's range, in which NCCL's listeners are."""
    return [20000 + (port * 7 + attempt * 997) % 9000 for attempt in range(1, 4)]


async def knock(host: str, port: int, hello: Hello) -> Channel | Miss:
    """Try once to be admitted by node 0 at `host` and `port`."""
    try:
        opening = asyncio.open_connection(host, port, happy_eyeballs_delay=0.25)
        channel = Channel(*await asyncio.wait_for(opening, _CONNECT_TIMEOUT))
    except (socket.gaierror, UnicodeError):
        return Miss(CauseId.HOSTNAME_UNRESOLVED, "has a name that does not resolve")
    except asyncio.TimeoutError:
        return Miss(
            CauseId.MASTER_UNREACHABLE, "does not answer: a firewall drops the packets, or the host is down"
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else "Connection refused"
        return Miss(CauseId.MASTER_UNREACHABLE, f"is not listening ({reason})")
    try:
        miss = await _introduce(channel, hello)
    except HandshakeError as refusal:
        miss = Miss(CauseId.LAUNCH_CONFIG, f"belongs to a node that {refusal}", refusal.remedy)
    except BROKEN:
        miss = Miss(CauseId.PORT_IN_USE, "belongs to a program that is not rankup")
    if miss:
        channel.close()
    return miss or channel


async def _introduce(channel: Channel, hello: Hello) -> Miss | None:
    # A dial to a local port that nobody has can be given that very port as its own.
    if channel.writer.get_extra_info("sockname") == channel.writer.get_extra_info("peername"):
        return Miss(CauseId.MASTER_UNREACHABLE, "is not listening")
    channel.writer.write(framing.CONTROL_OPENING)
    answer = await asyncio.wait_for(channel.reader.readexactly(len(framing.NODE_0_ANSWER)), _ANSWER_TIMEOUT)
    if answer == framing.CONTROL_NONCE:
        return Miss(
            CauseId.PORT_IN_USE,
            "is a running torch store: node 0 was started with plain torchrun, another job has the "
            "port, or this job started with another node in this one's place",
        )
    if answer != framing.NODE_0_ANSWER:
        raise framing.WireError("not node 0 of a job")
    await asyncio.wait_for(greet_node_0(channel), 10)
    channel.send(OPENING, hello)
    reply = await asyncio.wait_for(channel.expect(REPLY), 10)
    if isinstance(reply, Rejected):
        channel.close()
        raise ClusterError(reply.finding)
    if isinstance(reply, Admitted):
        return None
    if isinstance(reply, Yourself):
        return YOURSELF
    if not isinstance(reply, OtherJob):
        raise framing.WireError("no answer to a hello")
    what = f"belongs to another rankup job ({reply.owner}): this node {reply.why}"
    return (
        Miss(CauseId.LAUNCH_CONFIG, what, _JOIN_OR_MOVE)
        if reply.is_final
        else Miss(CauseId.PORT_IN_USE, what)
    )


class RendezvousClient:
    def __init__(self, hello: Hello, say: Callable[[str], None]) -> None:
        self._hello, self._say = hello, say
        self._started = time.monotonic()

    async def join(self) -> ControlPlane:
        """Dial until node 0 answers, then wait for the other nodes."""
        spec, reminder, said = self._hello.spec, _FIRST_REMINDER, None
        while True:
            asked_after = time.monotonic() - self._started
            port, answer = await self.find_node_0()
            if isinstance(answer, Channel):
                return await self.wait_for_others(answer, port)
            waited = time.monotonic() - self._started
            if spec.spare and answer.cause == CauseId.LAUNCH_CONFIG and waited > _SEARCH_TIME:
                raise ClusterError(self._blame_node_0("The", answer))
            if waited > spec.join_timeout:
                raise ClusterError(self._blame_node_0(f"After {waited:.0f} s, the", answer))
            if asked_after > reminder or said not in (None, answer):
                reminder, said = min(reminder * 3, reminder + 120), answer
                advice = f". {answer.remedy}" if answer.remedy else ""
                self._say(f"waiting for node 0: {spec.endpoint} {answer.what}{advice}")
            await asyncio.sleep(min(0.05 + waited / 20, 1.0))

    async def find_node_0(self) -> tuple[int, Channel | Miss]:
        """Knock at the master port and, if a stranger has it, where node 0 would have moved."""
        spec, waited = self._hello.spec, time.monotonic() - self._started
        hello = msgspec.structs.replace(
            self._hello,
            spec=replace(spec, join_timeout=max(spec.join_timeout - waited, 0.0)),
            has_searched=waited > min(_SEARCH_TIME, spec.join_timeout / 2),
        )
        first = await knock(spec.master_addr, spec.master_port, hello)
        if (
            isinstance(first, Miss)
            and first.cause in (CauseId.PORT_IN_USE, CauseId.LAUNCH_CONFIG)
            and first != YOURSELF
        ):
            for port in spare_ports(spec.master_port):
                answer = await knock(spec.master_addr, port, hello)
                if isinstance(answer, Channel):
                    return port, answer
        return spec.master_port, first

    async def wait_for_others(self, channel: Channel, port: int) -> ControlPlane:
        deadline = self._started + self._hello.spec.join_timeout + _NODE_0_GRACE
        here = 0
        with contextlib.suppress(*BROKEN):
            while True:
                reply = await asyncio.wait_for(channel.expect(REPLY), max(deadline - time.monotonic(), 5))
                if isinstance(reply, StillWaiting):
                    self._say(reply.note)
                elif isinstance(reply, NodeId):
                    here = reply.node
                elif isinstance(reply, Rejected):
                    channel.close()
                    raise ClusterError(reply.finding)
                elif isinstance(reply, Welcome) and 0 < here < len(reply.nodes):
                    address = (channel.peer, port)
                    plane = ControlPlane(here, reply.nodes, address, reply.relay_key, reply.findings)
                    plane.attach(NODE_0, channel)
                    plane.keep_connected(self._hello.spec.master_addr, reply.control_port)
                    return plane
        channel.close()
        raise ClusterError(
            self._blame_node_0("The", Miss(CauseId.MASTER_UNREACHABLE, "fell silent during the rendezvous"))
        )

    def _blame_node_0(self, opening: str, miss: Miss) -> Finding:
        spec = self._hello.spec
        usual = advise(miss.cause, Facts(port=spec.master_port))
        return Finding(
            miss.cause,
            "certain",
            f"{opening} master address {spec.endpoint} {miss.what}.",
            ranks=tuple(range(spec.nproc)) if spec.node_rank else (),
            hosts=(spec.master_addr,),
            remedies=(Remedy(miss.remedy, kind="fix"),) if miss.remedy else usual,
        )
