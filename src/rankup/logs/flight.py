"""A Flight Recorder dump, live or from a file, as the collectives that one rank issued."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

DEFAULT_GROUP = "0"
# Python itself, torch, and rankup's parts inside a rank: none of them is where a user looks.
_LIBRARY = re.compile(
    r"^<|/lib(64)?/python3\.\d+t?/(?!site-packages|dist-packages)|-packages/torch/"
    r"|/rankup/(backend|run/inside)/"
)
# For the others, ranks may pass tensors of different sizes.
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    source: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def is_users(self) -> bool:
        return not _LIBRARY.search(self.file)


@dataclass(frozen=True)
class Collective:
    """`number` counts from 1 within `group`, and is the same on every rank if all is well."""

    group: str
    number: int
    operation: str
    backend: str = ""
    tensors: str = ""
    done: bool = False
    point_to_point: bool = False
    place: str = ""

    @property
    def lane(self) -> tuple[str, str]:
        """A group counts apart for each of its backends."""
        return self.group, self.backend

    @property
    def signature(self) -> str:
        """What must be equal on every rank of the group."""
        compare_size = self.operation in _SAME_SIZE and self.tensors
        return f"{self.operation} of {self.tensors}" if compare_size else self.operation


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, else the innermost."""
    return next((frame for frame in reversed(frames) if frame.is_users), frames[-1] if frames else None)


def read_collectives(dump: Any) -> tuple[Collective, ...]:
    """The entries of a dump, oldest first. Those that make no sense are left out."""
    entries = dump.get("entries") if isinstance(dump, dict) else None
    collectives = []
    for entry in entries if isinstance(entries, (list, tuple)) else ():
        try:
            collectives.append(_read_entry(entry))
        except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError):
            continue
    return tuple(collectives)


def _read_entry(entry: dict[str, Any]) -> Collective:
    backend, _, operation = entry["profiling_name"].rpartition(":")
    point_to_point = bool(entry.get("is_p2p"))
    # Before torch 2.4 there was one counter for both.
    counter = "seq_id" if "seq_id" in entry else "p2p_seq_id" if point_to_point else "collective_seq_id"
    elements = sum(math.prod(map(int, shape)) for shape in entry.get("input_sizes") or ())
    dtypes = entry.get("input_dtypes") or [""]
    frames = [Frame(each["filename"], int(each["line"]), each["name"]) for each in entry.get("frames") or ()]
    caller = users_frame(frames[::-1])
    return Collective(
        group=str(entry["process_group"][0]),
        number=int(entry[counter]),
        operation=operation.strip("_").replace("all_reduce_barrier", "barrier"),
        backend=backend,
        tensors=f"{elements} {dtypes[0].lower()}".strip() if entry.get("input_sizes") else "",
        # Gloo's `state` stays "scheduled" for good.
        done=bool(entry.get("retired")) or entry.get("state") == "completed",
        point_to_point=point_to_point,
        place=caller.place if caller else "",
    )
