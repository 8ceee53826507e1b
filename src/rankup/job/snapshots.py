"""Where one rank stands at one moment."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from rankup.inprocess.protocol import ENGINES, MAIN_WORLD, Owner
from rankup.job.collectives import MOST_RANKS, PENDING, Collective, Group, Sequencer
from rankup.job.stacks import Frame, users_frame

# "exiting" has finished the script, but its process is still there.
RankState = Literal["running", "stopped", "exiting", "finished", "dead"]
# A server's rank "awaits" the next request, or "follows" the one that does, in a broadcast or a receive.
Stance = Literal["works", "follows", "awaits"]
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
    # Its number counts in this world. Ray, or the rank that it helps, may own its life.
    world: str = MAIN_WORLD
    owner: Owner = ""
    stance: Stance = "works"

    def __post_init__(self) -> None:
        if not (0 <= self.rank < MOST_RANKS and 0 <= self.world_size <= MOST_RANKS):
            raise ValueError("no job has so many ranks")

    @property
    def exited(self) -> bool:
        return self.state in ("finished", "dead")

    @property
    def is_an_engines(self) -> bool:
        return kind_of(self.world) in ENGINES

    @property
    def calls_nccl_past_torch(self) -> bool:
        """If it calls NCCL at all."""
        return self.is_an_engines or not any(call.on_gpu for call in self.collectives)

    def unanswered(self) -> RankSnapshot:
        return replace(self, answered=False, stance="works", waited=None, unrecorded=(ANY_BACKEND,))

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


def kind_of(world: str) -> str:
    return world.partition("-")[0]


def together(stances: Iterable[Stance]) -> Stance:
    """Of several ranks of one world. If all its ranks together are "awaits", it is idle."""
    found = set(stances)
    return "works" if "works" in found or not found else "awaits" if "awaits" in found else "follows"
