"""Where one rank stands at one moment."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rankup.job.collectives import MOST_RANKS, PENDING, Collective, Group, Sequencer
from rankup.job.stacks import Frame, users_frame

# "exiting" has finished the script, but its process is still there.
RankState = Literal["running", "stopped", "exiting", "finished", "dead"]
ANY_BACKEND = "*"


class NcclStage(enum.IntEnum):
    """How far a process got through NCCL's start-up."""

    STARTED = enum.auto()
    CHOSE_NETWORK = enum.auto()
    MEETING_PEERS = enum.auto()
    CONNECTING = enum.auto()
    READY = enum.auto()
    CLOSED = enum.auto()


@dataclass(frozen=True)
class RankSnapshot:
    rank: int
    host: str = ""
    state: RankState = "running"
    world_size: int = 0
    # Whether it has called init_process_group, or was started by MPI.
    joined: bool = True
    # The stack of the thread that trains, and of the DataLoader worker that this thread waits for.
    frames: tuple[Frame, ...] = ()
    worker_frames: tuple[Frame, ...] = ()
    # The latest, oldest first, with at least the last and the oldest unfinished one of each group.
    collectives: tuple[Collective, ...] = ()
    groups: Mapping[str, Group] = field(default_factory=dict)
    # The backends whose record could not be read, so that a gap in `collectives` proves nothing.
    unrecorded: tuple[str, ...] = ()
    # False if it was asked and gave no answer, as when compiled code holds the interpreter.
    answered: bool = True
    # For how many seconds it has been waiting for other ranks, if that is known.
    waited: float | None = None
    # Seconds until the first of its unfinished GPU operations times out. Below 0 if one has.
    timeout_in: float | None = None
    # Whether its launcher would start it again.
    restartable: bool = False
    # Known only from NCCL's INFO lines in a log.
    nccl_stage: NcclStage | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.rank < MOST_RANKS and 0 <= self.world_size <= MOST_RANKS):
            raise ValueError("no job has so many ranks")

    @property
    def exited(self) -> bool:
        return self.state in ("finished", "dead")

    @property
    def place(self) -> str:
        frame = users_frame(self.frames)
        return frame.place if frame else ""

    @functools.cached_property
    def pending(self) -> tuple[Collective, ...]:
        """The unfinished sends and receives, and each group's oldest unfinished collective. Oldest first."""
        found, seen = [], set()
        for each in [each for each in self.collectives if each.state in PENDING]:
            if each.point_to_point:
                found.append(each)
            elif each.sequencer not in seen:
                seen.add(each.sequencer)
                found.append(each)
        return tuple(found)

    @functools.cached_property
    def latest(self) -> dict[Sequencer, Collective]:
        """The last collective that it issued on each group."""
        return {(each.group, each.backend): each for each in self.collectives if not each.point_to_point}

    def records(self, backend: str) -> bool:
        return backend not in self.unrecorded and ANY_BACKEND not in self.unrecorded
