"""The latest calls of each group, in the shape of torch's Flight Recorder, for a watcher in another thread.

Recording appends one short list. All the formatting is left to `dump`, and neither side takes a lock.
"""

from __future__ import annotations

import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankup.backend.calls import CallSignature

if TYPE_CHECKING:
    import torch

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

# The collective's number, the message's number or 0, the call's signature or the message's name, the inputs'
# shapes and dtypes, and the time. A list, since the core's `Runner` fills in the first.
Entry = list[Any]


def queued_entry(call: CallSignature, inputs: Sequence[torch.Tensor]) -> Entry:
    return [0, 0, call, [(t.shape, t.dtype) for t in inputs], time.time_ns()]


class Recorder:
    def __init__(self, name: str, rank: int, ranks: Sequence[int]) -> None:
        self.name = name
        self.describe: Callable[[], str] = str
        # The collectives that wait behind the one with the given number.
        self.queued: Callable[[int], list[Entry]] = lambda started: []
        # The core's `Runner` writes these four too.
        self.started = self.completed = 0
        self.begun: deque[Entry] = deque(maxlen=_KEPT)
        self.latest = queued_entry(CallSignature("", b"", ""), ())  # Of the collectives.
        self._rank = rank
        self._ranks = list(ranks)
        self._open_messages: set[int] = set()
        _recorders[id(self)] = self

    def collective_started(self, call: CallSignature, inputs: Sequence[torch.Tensor]) -> int:
        """Return its number, which counts from 1."""
        entry = queued_entry(call, inputs)
        entry[0] = number = self.started + 1
        self.begun.append(entry)
        self.latest = entry
        self.started = number
        return number

    @property
    def enqueued(self) -> int:
        started = self.started
        return started + len(self.queued(started))

    def message_posted(self, number: int, name: str, tensor: torch.Tensor, peer: int | None) -> None:
        arrow = "->" if name == "send" else "<-"
        name = name if peer is None else f"{name} {self._rank}{arrow}{peer}"
        self._open_messages.add(number)
        self.begun.append([self.enqueued, number, name, [(tensor.shape, tensor.dtype)], time.time_ns()])

    def message_ended(self, number: int) -> None:
        self._open_messages.discard(number)

    def close(self) -> None:
        _recorders.pop(id(self), None)

    def config(self) -> dict[str, str]:
        return {"name": self.name, "desc": self.describe(), "ranks": str(self._ranks)}

    def status(self) -> dict[str, int]:
        return {
            "last_enqueued_collective": self.enqueued,
            "last_started_collective": self.started,
            "last_completed_collective": self.completed,
        }

    def entries(self) -> list[dict[str, Any]]:
        while True:
            started = self.started
            begun, queued = self.begun.copy(), self.queued(started)
            if started == self.started:
                break
        waiting = [[started + place, *entry[1:]] for place, entry in enumerate(queued, 1)]
        found, description = [], self.describe()
        for collective, message, call, inputs, created in (*begun, *waiting):
            retired = message not in self._open_messages if message else collective <= self.completed
            dtypes = [str(dtype).removeprefix("torch.") for _, dtype in inputs]
            found.append(
                {
                    "process_group": [self.name, description],
                    "collective_seq_id": collective,
                    "p2p_seq_id": message,
                    "is_p2p": bool(message),
                    "profiling_name": f"rankup:{call if message else call.name}",
                    "input_sizes": [list(shape) for shape, _ in inputs],
                    "input_dtypes": [_SCALAR_TYPES.get(dtype, dtype.capitalize()) for dtype in dtypes],
                    "time_created_ns": created,
                    "state": "completed" if retired else "scheduled",
                    "retired": retired,
                }
            )
        return found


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
