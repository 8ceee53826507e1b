"""How a node introduces itself, and how both sides prove that they know RANKUP_TOKEN."""

from __future__ import annotations

import hmac
import os
import re
import secrets
from dataclasses import dataclass

from rankup import records
from rankup.control import framing
from rankup.control.channel import Channel
from rankup.job.spec import JobSpec
from rankup.version import __version__

# Raised when a change to any message would confuse a node of an earlier release.
PROTOCOL = 2


class Refused(Exception):
    """The other side is a rankup node that this one cannot work with. The text follows its name."""


@dataclass(frozen=True)
class Hello:
    hostname: str
    spec: JobSpec
    # Tells a node that dials its own public address from a second node.
    instance: str
    # Set once the node has looked in vain for a leader that runs the same script.
    any_script: bool = False
    # The only ones at which the other nodes will test the network to this one.
    addresses: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Greeting:
    protocol: int
    nonce: str = ""
    proof: str = ""
    # The first release did not say.
    release: str = ""


def _greet(channel: Channel, nonce: str = "", proof: str = "") -> None:
    channel.send("greeting", _Greeting(PROTOCOL, nonce, proof, __version__))


async def greet_leader(channel: Channel) -> None:
    """The dialling side. It proves the token first, so that a scanner gets nothing to guess at."""
    challenge = await _greeting(channel)
    nonce = secrets.token_hex(16)
    _greet(channel, nonce, _proof("member", challenge.nonce, nonce))
    _verify(await _greeting(channel), _proof("leader", challenge.nonce, nonce))


async def greet_member(channel: Channel) -> None:
    """The listening side."""
    nonce = secrets.token_hex(16)
    channel.writer.write(framing.LEADER_ANSWER)
    _greet(channel, nonce)
    answer = await _greeting(channel)
    try:
        _verify(answer, _proof("member", nonce, answer.nonce))
    except Refused:
        _greet(channel)
        raise
    _greet(channel, proof=_proof("leader", nonce, answer.nonce))


async def _greeting(channel: Channel) -> _Greeting:
    greeting = records.decode(_Greeting, (await channel.receive(framing.STRANGER_LIMIT))[1])
    if not (greeting.nonce + greeting.proof).isascii():
        raise framing.WireError("a greeting is not ASCII")
    return greeting


def _verify(greeting: _Greeting, proof: str) -> None:
    if greeting.protocol != PROTOCOL:
        theirs = greeting.release if re.fullmatch(r"[\w.+]{1,40}", greeting.release, re.ASCII) else "0.1.0"
        raise Refused(
            f"runs another release of rankup: {theirs} with protocol {greeting.protocol}, "
            f"where this node has {__version__} with protocol {PROTOCOL}"
        )
    if not hmac.compare_digest(greeting.proof, proof):
        raise Refused("has another RANKUP_TOKEN")


def _proof(role: str, leader_nonce: str, member_nonce: str) -> str:
    token = os.fsencode(os.environ.get("RANKUP_TOKEN", ""))
    return hmac.new(token, f"{role}/{leader_nonce}/{member_nonce}".encode(), "sha256").hexdigest()
