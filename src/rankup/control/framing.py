"""The bytes on the master port: an opening that says who calls, then frames of JSON."""

from __future__ import annotations

import json
import math
import struct
from typing import Any

# Every client of torch's store begins with its VALIDATE query. Ours go on with its PING, whose nonce
# says what they want. A real store echoes the nonce and is not disturbed, so a node can ask a port
# who has it. torch's own nonce is a process id, which is always smaller than these.
STORE_OPENING = b"\x00" + struct.pack("<I", 0x3C85F7CE)
_PING = b"\x0d"
CONTROL_NONCE = b"RKUP"
CONTROL_OPENING = STORE_OPENING + _PING + CONTROL_NONCE
RELAY_OPENING = STORE_OPENING + _PING + b"RKRL"
NODE_0_ANSWER = b"rkup"

HEADER = struct.Struct(">I")
STRANGER_LIMIT = 4096
MEMBER_LIMIT = 16 << 20


class WireError(ConnectionError):
    """The other side broke the protocol."""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no number")
    return number


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def pack(message: dict[str, Any]) -> bytes:
    payload = _ENCODER.encode(message).encode()
    return HEADER.pack(len(payload)) + payload


def payload_size(header: bytes, limit: int) -> int:
    size: int = HEADER.unpack(header)[0]
    if size > limit:
        raise WireError(f"a message of {size} bytes is over the limit of {limit}")
    return size


def unpack(payload: bytes) -> dict[str, Any]:
    try:
        message = _DECODER.decode(payload.decode())
    except (ValueError, RecursionError):
        raise WireError("a message is not JSON") from None
    if not isinstance(message, dict) or not isinstance(message.get("kind"), str):
        raise WireError("a message has no kind")
    return message
