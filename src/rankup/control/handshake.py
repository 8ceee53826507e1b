"""How two nodes prove that they speak one protocol, and know RANKUP_TOKEN."""

from __future__ import annotations

import hmac
import os
import secrets

from rankup.control import framing
from rankup.control.channel import Channel
from rankup.control.messages import GREETING, Greeting
from rankup.version import __version__

# Raised when a change to any message would confuse a node of an earlier release.
PROTOCOL = 4
_TOKEN = "RANKUP_TOKEN"


class HandshakeError(Exception):
    """The other side is a rankup node that this one cannot work with. The text follows its name."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__(what)
        self.remedy = remedy


def _greet(channel: Channel, nonce: str = "", proof: str = "") -> None:
    channel.send(GREETING, Greeting(PROTOCOL, __version__, nonce, proof))


async def greet_node_0(channel: Channel, key: str = "") -> None:
    """The dialling side. It proves the token first, so that a scanner gets nothing to guess at.

    A `key` takes the place of RANKUP_TOKEN.
    """
    challenge = await _greeting(channel)
    nonce = secrets.token_hex(16)
    _greet(channel, nonce, _proof(key, "client", challenge.nonce, nonce))
    _verify(await _greeting(channel), _proof(key, "server", challenge.nonce, nonce))


async def greet_caller(channel: Channel, key: str = "") -> None:
    """The listening side."""
    nonce = secrets.token_hex(16)
    channel.writer.write(framing.NODE_0_ANSWER)
    _greet(channel, nonce)
    answer = await _greeting(channel)
    try:
        _verify(answer, _proof(key, "client", nonce, answer.nonce))
    except HandshakeError:
        _greet(channel)
        raise
    _greet(channel, proof=_proof(key, "server", nonce, answer.nonce))


async def _greeting(channel: Channel) -> Greeting:
    return await channel.expect(GREETING, framing.STRANGER_LIMIT)


def _verify(greeting: Greeting, proof: str) -> None:
    if greeting.protocol != PROTOCOL:
        raise HandshakeError(
            f"runs another release of rankup: {greeting.release} with protocol {greeting.protocol}, "
            f"where this node has {__version__} with protocol {PROTOCOL}",
            "Install the same release of rankup on every node.",
        )
    if not hmac.compare_digest(greeting.proof, proof):
        raise HandshakeError("has another RANKUP_TOKEN", "Set the same RANKUP_TOKEN on every node.")


def _proof(key: str, role: str, server_nonce: str, client_nonce: str) -> str:
    return sign(f"{role}/{server_nonce}/{client_nonce}", key)


def sign(text: str, key: str = "") -> str:
    return hmac.new(os.fsencode(key or os.environ.get(_TOKEN, "")), os.fsencode(text), "sha256").hexdigest()


def has_token() -> bool:
    return bool(os.environ.get(_TOKEN))
