"""How two nodes prove that they speak one protocol, and know RANKUP_TOKEN."""

from __future__ import annotations

import hmac
import os
import re
import secrets

from rankup.control import framing
from rankup.control.channel import Channel
from rankup.control.messages import GREETING, Greeting
from rankup.version import __version__

# Raised when a change to any message would confuse a node of an earlier release.
PROTOCOL = 2


class HandshakeError(Exception):
    """The other side is a rankup node that this one cannot work with. The text follows its name."""


def _greet(channel: Channel, nonce: str = "", proof: str = "") -> None:
    channel.send(GREETING, Greeting(PROTOCOL, nonce, proof, __version__))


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
    except HandshakeError:
        _greet(channel)
        raise
    _greet(channel, proof=_proof("leader", nonce, answer.nonce))


async def _greeting(channel: Channel) -> Greeting:
    greeting = await channel.expect(GREETING, framing.STRANGER_LIMIT)
    if not (greeting.nonce + greeting.proof).isascii():
        raise framing.WireError("a greeting is not ASCII")
    return greeting


def _verify(greeting: Greeting, proof: str) -> None:
    if greeting.protocol != PROTOCOL:
        theirs = greeting.release if re.fullmatch(r"[\w.+]{1,40}", greeting.release, re.ASCII) else "0.1.0"
        raise HandshakeError(
            f"runs another release of rankup: {theirs} with protocol {greeting.protocol}, "
            f"where this node has {__version__} with protocol {PROTOCOL}"
        )
    if not hmac.compare_digest(greeting.proof, proof):
        raise HandshakeError("has another RANKUP_TOKEN")


def _proof(role: str, leader_nonce: str, member_nonce: str) -> str:
    token = os.fsencode(os.environ.get("RANKUP_TOKEN", ""))
    return hmac.new(token, f"{role}/{leader_nonce}/{member_nonce}".encode(), "sha256").hexdigest()
