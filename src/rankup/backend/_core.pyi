"""The C core, built from `core/`. It may be missing: `native` says whether it is there."""

from collections.abc import Callable, Sized
from typing import Any, Literal, final

import torch

from rankup.backend.frames import Event
from rankup.backend.recorder import Recorded
from rankup.backend.repeats import Fingerprint, Repeat
from rankup.backend.transport.link import PeerLink
from rankup.backend.work import Work

STEP_SEND: int
STEP_RECEIVE: int
STEP_CHECK: int
STEP_REDUCE: int
STEP_LEND: int
STEP_REDUCE_LENT: int
STEP_TAKE_BACK: int
STEP_COPY: int
STEP_COMBINE: int
STEP_COMPARE: int
RUN_WAITING: int
RUN_DONE: int
RUN_CLOSED: int
RUN_MISMATCH: int

@final
class Kernel:
    def __call__(self, left: memoryview, right: memoryview, out: memoryview, /) -> None: ...

def kernels() -> dict[str, dict[tuple[str, str], Kernel]]:
    """By instruction set, this processor's best first, and then by operation and dtype."""

@final
class CoreChannel:
    """A `PeerLink`'s inside. It does not own its socket. A count of -1 means that it has closed."""

    piece: int
    def write(self, data: memoryview, /) -> int: ...
    def read(self, into: memoryview, /) -> int: ...
    def events(self, writing: bool, /) -> int: ...
    def close(self) -> None: ...

def socket_channel(peer: int, socket: int, piece: int, /) -> CoreChannel: ...
def ring_channel(peer: int, doorbell: int, memory: memoryview, first: bool, /) -> CoreChannel: ...

# Its kind, channel, data, left and right operands, kernel, the index in its round of the step that it trails
# or -1, and whether `left` is the first operand of a reduction. A check has the stamp as its `left`.
Step = tuple[
    int, CoreChannel | None, memoryview, memoryview | None, memoryview | None, Kernel | None, int, bool
]
_Watch = Callable[[float, list[int]], None]

@final
class Schedule:
    """Rounds of steps. What they do to `buffers`, each run does to its own."""

    def __new__(cls, rounds: list[list[Step]], buffers: list[memoryview], /) -> Schedule: ...
    def run(self, buffers: list[memoryview], watch: _Watch, /) -> tuple[int, int]:
        """Return how it ended, and the peer at fault."""
    def resume(self, watch: _Watch, /) -> tuple[int, int]:
        """Go on with what a `Runner` has begun."""
    def has_checked(self) -> bool:
        """Whether all the stamps have come."""

def know_tensors(
    plain_types: tuple[type, ...], dtypes: dict[torch.dtype, tuple[int, int, bool]], dlpack: object, /
) -> None:
    """For each dtype its code, its size, and whether it is complex. `dlpack` is torch's, if any."""

def know_options(offsets: dict[type, tuple[int, ...]], /) -> None: ...
def layout(buffers: list[memoryview], /) -> bytes | None:
    """Their sizes and overlaps. None if they are too many for a schedule."""

def fingerprint(name: str, args: tuple[Any, ...], /) -> Fingerprint | None:
    """Equal for calls that differ only in where their tensors lie. `name` counts by its identity.

    None unless there are options, and all else is flat tensors, integers, and lists of them.
    """

# With the collective's number, tensors and options, and a place for its handle.
Job = tuple[Repeat, int, list[torch.Tensor], Any, list[Work]]

# None if the call is unknown or the group is busy, and True if it blocks and has ended. Else whether it has
# ended, and its job, which is left for the worker if it has not.
Outcome = Literal[True] | tuple[bool, Job] | None

@final
class Runner:
    """It is also the lock of the group's turn."""

    job: Job | None
    closed: bool
    started: int
    completed: int
    def __new__(
        cls, repeats: dict[bytes, Repeat], stamp: memoryview, collectives: Sized, callbacks: Sized, /
    ) -> Runner:
        """It repeats nothing while either queue holds something."""
    def repeat(self, name: str, args: tuple[Any, ...], /) -> Outcome: ...
    def records(self) -> list[tuple[int, Recorded, int]]:
        """The latest calls that it has begun, with their numbers and times."""
    def acquire(self, blocking: bool, /) -> bool: ...
    def release(self) -> None: ...
    def locked(self) -> bool: ...
    def ring(self) -> None: ...
    def wait(self) -> None:
        """For the worker: sleep until a ring, then go on with a job that was left, while it moves."""
    def take(self) -> Job | None:
        """For the worker, with the turn: the job that was left, or None."""
    def has_ended(self, number: int, /) -> bool:
        """Whether that job has ended well, though the worker may still be waiting for the GIL."""

@final
class Request:
    """A send or recv. The engine keeps its tensor until it has ended."""

    sending: bool
    peer: int  # ANY_SOURCE, until such a recv has its match.
    tag: int
    number: int  # In its group, from 1.
    dtype: int
    size: int
    has_ended: bool
    is_done: bool  # Whether it has ended well.
    error: BaseException | None
    def attend(self) -> bool:
        """Do the engine's work for as long as frames move, and return `is_done`."""
    def sleep(self, seconds: float, /) -> bool:
        """Return `has_ended`, early after a signal."""
    def cancel(self, error: BaseException, /) -> None:
        """End it, unless it has ended. Its memory is then no longer used."""
    def watch(self, callback: Callable[[], None], /) -> bool:
        """Have `serve` return the callback at the end. False if that is past."""

@final
class Engine:
    """Moves frames and matches messages. A connection has a number, and a group has a slot."""

    def connect(self, connection: int, link: PeerLink, /) -> None: ...
    def disconnect(self, connection: int, /) -> None: ...
    def open_group(self, slot: int, rank: int, peers: list[tuple[int, int]], /) -> None:
        """For each rank, the connection to it and the group's slot there."""
    def close_group(self, slot: int, /) -> None: ...
    def post(self, slot: int, sending: bool, peer: int, tag: int, tensor: torch.Tensor, /) -> Request | None:
        """None unless the tensor is flat."""
    def open_requests(self, slot: int, /) -> list[Request]: ...
    def post_frame(
        self, connection: int, slot: int, source: int, kind: int, number: int, payload: memoryview, /
    ) -> None: ...
    def has_backlog(self, connection: int, /) -> bool: ...
    def serve(self, patience: int, /) -> tuple[list[Event], list[Callable[[], None]]]:
        """For its thread: work until news, a `summon`, or `patience` ms of sleep unless that is -1."""
    def summon(self) -> None: ...
    def close(self) -> None: ...
    def disown(self) -> None:
        """In a forked child."""
