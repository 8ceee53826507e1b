"""The latest calls of each group, in the shape of torch's Flight Recorder, for a watcher in another thread.

Recording appends one short tuple. All the formatting is left to `dump`, and neither side takes a lock.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankup.backend.calls import CallSignature
from rankup.backend.frames import ANY_SOURCE

if TYPE_CHECKING:
    import torch

    from rankup.backend.native import core

_KEPT = 256
_recorders: weakref.WeakValueDictionary[int, Recorder] = weakref.WeakValueDictionary()
# Where c10d's names for dtypes, which the Flight Recorder prints, are not just capitalised.
_SCALAR_TYPES = {
    "float32": "Float",
    "float64": "Double",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}

Recorded = tuple[Any, list[Any]]
"""A call's signature, or a message's request with the peer that it named; the inputs' shapes and dtypes."""
Entry = tuple[int, Recorded, int]
"""With the number of the collective, or for a message of the last one before it, and the time."""


def recorded(call: CallSignature, inputs: Sequence[torch.Tensor]) -> Recorded:
    return call, [(tensor.shape, tensor.dtype) for tensor in inputs]


def queued_entry(call: CallSignature, inputs: Sequence[torch.Tensor]) -> Entry:
    return 0, recorded(call, inputs), time.time_ns()


class _Counts:
    """What stands in for the core's `Runner`, which counts, and records the calls that it repeats."""

    started = completed = 0

    def records(self) -> list[Entry]:
        return []


class Recorder:
    def __init__(self, name: str, rank: int, ranks: Sequence[int]) -> None:
        self.name = name
        self.describe: Callable[[], str] = str
        # The collectives that wait behind the one with the given number.
        self.queued: Callable[[int], list[Entry]] = lambda started: []
        self.counts: core.Runner | _Counts = _Counts()
        self._begun: deque[Entry] = deque(maxlen=_KEPT)
        self._latest = queued_entry(CallSignature("", b"", ""), ())  # Of the collectives among those.
        self._rank = rank
        self._ranks = list(ranks)
        _recorders[id(self)] = self

    def collective_started(self, call: CallSignature, inputs: Sequence[torch.Tensor]) -> int:
        """Return its number, which counts from 1."""
        number = self.counts.started + 1
        self._latest = number, recorded(call, inputs), time.time_ns()
        self._begun.append(self._latest)
        self.counts.started = number
        return number

    @property
    def latest(self) -> tuple[int, CallSignature]:
        number, (call, _), _ = max([self._latest, *self.counts.records()[-1:]], key=lambda entry: entry[0])
        return number, call

    @property
    def enqueued(self) -> int:
        started = self.counts.started
        return started + len(self.queued(started))

    def message_posted(self, request: object, tensor: torch.Tensor, peer: int) -> None:
        self._begun.append((self.enqueued, ((request, peer), [(tensor.shape, tensor.dtype)]), time.time_ns()))

    def close(self) -> None:
        _recorders.pop(id(self), None)

    def config(self) -> dict[str, str]:
        return {"name": self.name, "desc": self.describe(), "ranks": str(self._ranks)}

    def status(self) -> dict[str, int]:
        return {
            "last_enqueued_collective": self.enqueued,
            "last_started_collective": self.counts.started,
            "last_completed_collective": self.counts.completed,
        }

    def entries(self) -> list[dict[str, Any]]:
        while True:
            started = self.counts.started
            begun, queued = [*self._begun.copy(), *self.counts.records()], self.queued(started)
            if started == self.counts.started:
                break
        begun.sort(key=lambda entry: (entry[0], not isinstance(entry[1][0], CallSignature)))
        waiting = [(started + place, *entry[1:]) for place, entry in enumerate(queued, 1)]
        found, description = [], self.describe()
        for collective, (call, inputs), created in (*begun[-_KEPT:], *waiting):
            if isinstance(call, CallSignature):
                message, name, retired = 0, call.name, collective <= self.counts.completed
            else:
                request, peer = call
                message, name, retired = request.number, self._name_of(request.sending, peer), request.is_done
            dtypes = [str(dtype).removeprefix("torch.") for _, dtype in inputs]
            found.append(
                {
                    "process_group": [self.name, description],
                    "collective_seq_id": collective,
                    "p2p_seq_id": message,
                    "is_p2p": bool(message),
                    "profiling_name": f"rankup:{name}",
                    "input_sizes": [list(shape) for shape, _ in inputs],
                    "input_dtypes": [_SCALAR_TYPES.get(dtype, dtype.capitalize()) for dtype in dtypes],
                    "time_created_ns": created,
                    "state": "completed" if retired else "scheduled",
                    "retired": retired,
                }
            )
        return found

    def _name_of(self, sending: bool, peer: int) -> str:
        if peer == ANY_SOURCE:
            return "recv"
        return f"send {self._rank}->{peer}" if sending else f"recv {self._rank}<-{peer}"


def dump(with_entries: bool) -> dict[str, Any]:
    """The state of this process's groups. `pg_config` and `pg_status` are both keyed by the group's name."""
    recorders = [recorder for reference in _recorders.valuerefs() if (recorder := reference())]
    state: dict[str, Any] = {
        "pg_config": {recorder.name: recorder.config() for recorder in recorders},
        "pg_status": {recorder.name: recorder.status() for recorder in recorders},
    }
    if with_entries:
        state["entries"] = [entry for recorder in recorders for entry in recorder.entries()]
    return state
