"""The frames on a connection that groups share. Each names the slot of the group that it is for.

A sender OFFERs a message. A small one travels in the offer. For a large one the receiver ACCEPTs once it has
a matching recv, and the DATA goes straight into its tensor. The send ends with the RECEIPT, so a size or
dtype that does not match raises on both sides. The engine acts on these four, and hands the rest on.
"""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

# core/engine.h has the same.
MOST_INLINE = 64 * 1024
MOST_PAYLOAD = 65 * 1024
"""The longest payload that is taken in without a place having been made for it."""
CHUNK = 1024 * 1024
"""The most DATA in a frame."""
ANY_SOURCE = -1
HEADER = struct.Struct("=IIiIqqQQ")
MISMATCHED = struct.Struct("=4Q")  # The dtype and size that were sent, then those that were expected.


class FrameKind(enum.IntEnum):
    # Events that come from no peer: a connection has ended, or a recv does not fit its message.
    LOST = -2
    MISMATCH = -1
    # Send and recv.
    OFFER = 1
    ACCEPT = 2
    DATA = 3
    RECEIPT = 4
    # Health.
    STATUS = 5
    FAULT = 6
    GOODBYE = 7
    GONE = 8
    # Links.
    DIAL = 9
    VOTE = 10
    BYTES = 11
    CREDIT = 12


class Header(NamedTuple):
    slot: int
    source: int  # The sender's rank in the group.
    kind: int
    dtype: int = 0
    number: int = 0
    tag: int = 0
    size: int = 0  # Of the payload.
    total: int = 0  # Of the message that is offered.


Event = tuple[int, int, int, int, int, bytes]
"""A frame's connection, slot, source, kind, number and payload. The number of a MISMATCH is the tag."""
