"""The typed messages of the control plane. A frame names its `Topic`, which says what its body must be."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec

from rankup import records
from rankup.control import framing
from rankup.job.spec import JobSpec, Node
from rankup.report import Finding

T = TypeVar("T")


@dataclass(frozen=True)
class Topic(Generic[T]):
    """`kind` is the type of its messages, most often a tagged union."""

    name: str
    kind: Any

    def pack(self, message: T) -> bytes:
        data = framing.pack({"kind": self.name, "body": records.encode(message)})
        framing.payload_size(data[: framing.HEADER.size], framing.MEMBER_LIMIT)
        return data

    def read(self, body: Any) -> T:
        """Raises `records.RecordError`."""
        message: T = records.decode(self._envelope, {"body": body}).body
        return message

    @cached_property
    def _envelope(self) -> Any:
        """msgspec works out a struct's types once, but a bare union's for each message."""
        return msgspec.defstruct("Envelope", [("body", self.kind)])


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


@dataclass(frozen=True)
class Greeting:
    """Every release sends this first and in this form, so that two can refuse each other by name."""

    protocol: int
    release: str
    nonce: str = ""
    proof: str = ""

    def __post_init__(self) -> None:
        if not (
            (self.nonce + self.proof).isascii() and re.fullmatch(r"[\w.+]{1,40}", self.release, re.ASCII)
        ):
            raise ValueError("a greeting makes no sense")


@dataclass(frozen=True)
class Software:
    """What a node would run. A field is empty where that is not known."""

    script_digest: str = ""
    torch: str = ""


@dataclass(frozen=True)
class Identity:
    """Digests of a node's command, and of the scheduler's job that it runs in.

    Each word is under its place, as it is and with the node's own name and rank left out.
    """

    words: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    allocation: str = ""


class Hello(_Message, frozen=True):
    hostname: str
    spec: JobSpec
    # Tells a node that dials its own public address from a second node.
    instance: str
    # Set once the node has looked in vain for a node 0 that runs its command and has its place free.
    has_searched: bool = False
    # The only ones at which the other nodes will test the network to this one.
    addresses: tuple[str, ...] = ()
    software: Software = Software()
    identity: Identity = Identity()


class Reconnect(_Message, frozen=True):
    """`key` is the job's own. `received` counts node 0's messages that the node has."""

    key: str
    node: int
    received: int


class Admitted(_Message, frozen=True):
    pass


class Yourself(_Message, frozen=True):
    pass


class OtherJob(_Message, frozen=True):
    """`owner` names node 0's process. `why` follows "this node", and holds nothing of the job's command."""

    owner: str = ""
    why: str = ""
    # Whether it will never take this node for a spare.
    is_final: bool = False


class Rejected(_Message, frozen=True):
    finding: Finding


class StillWaiting(_Message, frozen=True):
    note: str


class NodeId(_Message, frozen=True):
    """Apart from the `Welcome`, which is long and the same for all."""

    node: int


class Welcome(_Message, frozen=True):
    nodes: tuple[Node, ...]
    relay_key: str
    findings: tuple[Finding, ...]
    # Where a node reconnects once torch's store has the master port.
    control_port: int

    def __post_init__(self) -> None:
        if not (self.relay_key.isalnum() and 0 < self.control_port < 65536):
            raise ValueError("a welcome makes no sense")


class Reconnected(_Message, frozen=True):
    received: int


class Beat(_Message, frozen=True):
    """How many messages have arrived."""

    received: int


class Resend(_Message, frozen=True):
    """The number of the next message, after a reconnection."""

    first: int


class Goodbye(_Message, frozen=True):
    pass


class Share(_Message, frozen=True):
    """A node's part of a gather or a broadcast among the cluster of this `epoch`."""

    epoch: int
    value: Any


class Abort(_Message, frozen=True):
    epoch: int
    finding: Finding


Reply = Admitted | Yourself | OtherJob | Rejected | StillWaiting | NodeId | Welcome | Reconnected
GREETING = Topic[Greeting]("greeting", Greeting)
OPENING = Topic[Hello | Reconnect]("opening", Hello | Reconnect)
REPLY = Topic[Reply]("reply", Reply)
LINK = Topic[Beat | Resend | Goodbye]("link", Beat | Resend | Goodbye)
CLUSTER = Topic[Share | Abort]("cluster", Share | Abort)
