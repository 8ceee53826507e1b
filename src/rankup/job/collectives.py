"""Process groups, and the operations that ranks issue on them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rankup.job.stacks import HiddenIn

DEFAULT_GROUP = "0"
MOST_RANKS = 1 << 20

# "connecting": its communicator is still being built. "unknown": issued, and the record says no more.
CollectiveState = Literal["connecting", "scheduled", "started", "completed", "unknown"]
PENDING = ("connecting", "scheduled", "started")
# How the names of the backends begin that run on a stream.
ON_GPU = ("nccl", "xccl")
# A group's name and one of its backends. Each numbers its collectives apart.
Sequencer = tuple[str, str]


@dataclass(frozen=True)
class Group:
    """A process group. `label` is what users call it, such as a DeviceMesh's `tp`."""

    label: str = ""
    # The members as ranges (start, stop, step), since every rank of a large job sends them. None if unknown.
    spans: tuple[tuple[int, int, int], ...] = ()

    def __post_init__(self) -> None:
        ends = [end for start, stop, _ in self.spans for end in (start, stop)]
        if ends and not 0 <= min(ends) <= max(ends) <= MOST_RANKS:
            raise ValueError("a group has a rank that no job has")
        if sum(len(range(*span)) for span in self.spans) > MOST_RANKS:
            raise ValueError("a group is larger than any job")

    @classmethod
    def of(cls, members: Iterable[int], label: str = "") -> Group:
        spans: list[tuple[int, int, int]] = []
        for rank in sorted(set(members)):
            if spans:
                start, stop, step = spans[-1]
                last = stop - 1
                if start == last or rank - last == step:
                    spans[-1] = (start, rank + 1, rank - last)
                    continue
            spans.append((rank, rank + 1, 1))
        return cls(label, tuple(spans))

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        return tuple(rank for span in self.spans for rank in range(*span))


@dataclass(frozen=True)
class Collective:
    """One operation of one rank: a collective, a send or receive, or a batch of those."""

    group: str
    # Counts the group's collectives from 1, and is the same on every member if all is well.
    # 0 for a send or receive, and where the members' numbers cannot be compared.
    number: int
    operation: str
    backend: str = ""
    state: CollectiveState = "scheduled"
    # `kind` and `tensors` must be the same on every member. Each is empty where that is not known.
    kind: str = ""
    tensors: str = ""
    point_to_point: bool = False
    # Global ranks.
    sends_to: tuple[int, ...] = ()
    receives_from: tuple[int, ...] = ()
    # The user's line that issued it.
    place: str = ""
    hidden_in: HiddenIn = ""

    @property
    def sequencer(self) -> Sequencer:
        return self.group, self.backend

    @property
    def pending(self) -> bool:
        return self.state in PENDING

    @property
    def on_gpu(self) -> bool:
        """Whether it runs on a stream: in order with the rank's others, while Python goes on."""
        return self.backend.startswith(ON_GPU)

    @property
    def signature(self) -> str:
        return f"{self.operation} of {self.tensors}" if self.tensors else self.operation
