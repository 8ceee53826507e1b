"""The C core, built from `core/`. It may be missing: `native` says whether it is there."""

import threading
from collections.abc import Callable
from typing import Any, final

from rankup.backend.recorder import Entry, Recorder

STEP_SEND: int
STEP_RECEIVE: int
STEP_CHECK: int
STEP_REDUCE: int
STEP_COPY: int
STEP_COMBINE: int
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
    """Rounds of steps. What they do to `buffer`, each run does to its own."""

    def __new__(cls, rounds: list[list[Step]], buffer: memoryview, /) -> Schedule: ...
    def run(self, buffer: memoryview, watch: _Watch, /) -> tuple[int, int]:
        """Return how it ended, and the peer at fault."""
    def resume(self, watch: _Watch, /) -> tuple[int, int]:
        """Go on with what a `Runner` has begun."""
    def has_checked(self) -> bool:
        """Whether all the stamps have come."""

@final
class Runner:
    job: Any
    def start(
        self,
        schedule: Schedule,
        address: int,
        size: int,
        stamp: memoryview,
        digest: bytes,
        turn: threading.Lock,
        recorder: Recorder,
        entry: Entry,
        job: object,
        blocking: bool,
        /,
    ) -> bool | None:
        """None if the group is busy; else whether it has ended. If not, `job` is left for the worker."""
    def ring(self) -> None: ...
    def wait(self) -> None:
        """For the worker: sleep until a ring, then go on with a job that was left, while it moves."""
    def take(self) -> Any:
        """For the worker, with the turn: the job that was left, or None."""
    def has_ended(self, number: int, /) -> bool:
        """Whether that job has ended well, though the worker may still be waiting for the GIL."""
