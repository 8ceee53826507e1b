"""Where one rank stands at one moment."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from rankup.logs.flight import Collective, Frame, users_frame
from rankup.report import Rank, Stack

State = Literal["running", "stopped", "exiting", "finished", "dead"]
RENDEZVOUS, INIT = "rendezvous", "init"

_TORCH_CALL = re.compile(
    r"_?(all_|barrier|batch_isend|broadcast|gather|i?recv|i?send|monitored_barrier|reduce|scatter)"
)
# mpi4py's calls are compiled and leave no frame, so only the calling line shows them.
_MPI_CALL = re.compile(
    r"(?i)(?:comm|world)\w*\.(allreduce|allgather|alltoall|barrier|bcast|gather|reduce|scatter|recv)\w*\("
)
_MOST_FRAMES = 12


@dataclass(frozen=True)
class Snapshot:
    """`collectives` are the latest, oldest first. `groups` has the members of its subgroups."""

    rank: int
    host: str = ""
    state: State = "running"
    world_size: int = 0
    # Whether it has called init_process_group, or was started by MPI.
    joined: bool = True
    frames: tuple[Frame, ...] = ()
    collectives: tuple[Collective, ...] = ()
    groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # Whether its launcher would start it again.
    restartable: bool = False

    @property
    def gone(self) -> bool:
        return self.state in ("exiting", "finished", "dead")

    @property
    def pending(self) -> list[Collective]:
        """The oldest unfinished collective of each group."""
        oldest: dict[tuple[str, str], Collective] = {}
        for collective in self.collectives if self.state == "running" else ():
            if not collective.done:
                oldest.setdefault(collective.lane, collective)
        return list(oldest.values())

    @property
    def blocked_in(self) -> str:
        """The distributed call that the stack is in, or an empty string."""
        if self.state != "running":
            return ""
        calls = [frame.function for frame in self.frames if frame.file.endswith("/distributed_c10d.py")]
        if "init_process_group" in calls:
            at_store = any(frame.file.endswith("/distributed/rendezvous.py") for frame in self.frames)
            return RENDEZVOUS if at_store else INIT
        if "new_group" in calls:
            return "new_group"
        if call := next(filter(_TORCH_CALL.match, calls), None):
            return call
        mpi_call = _MPI_CALL.search(self.frames[-1].source) if self.frames else None
        return mpi_call[1].lower() if mpi_call else ""

    @property
    def waits(self) -> bool:
        return bool(self.pending or self.blocked_in)

    @property
    def place(self) -> str:
        frame = users_frame(self.frames)
        return frame.place if frame else ""

    @property
    def importing(self) -> bool:
        return any("importlib._bootstrap" in frame.file for frame in self.frames)

    def progress(self) -> Rank:
        latest = next(reversed(self.collectives), None)
        count = sum({each.lane: each.number for each in self.collectives if not each.point_to_point}.values())
        if latest:
            phase, step = f"collective {count}", 3 + count
        elif self.blocked_in in (RENDEZVOUS, INIT):
            phase, step = self.blocked_in, 1 if self.blocked_in == RENDEZVOUS else 2
        elif self.joined:
            phase, step = "after init", 3
        else:
            phase, step = "importing" if self.importing else "before init", 0
        return Rank(
            self.rank, self.host, phase if self.state == "running" else f"{self.state}, {phase}", step
        )


def group_stacks(snapshots: Iterable[Snapshot]) -> tuple[Stack, ...]:
    """Identical stacks as one, the rarest first: that is usually where the fault is."""
    ranks_at = defaultdict(list)
    for snapshot in snapshots:
        if last := users_frame(snapshot.frames):
            shown = [frame for frame in snapshot.frames if frame.is_users] or [last]
            lines = tuple(f"{frame.function} ({frame.file}:{frame.line})" for frame in shown[-_MOST_FRAMES:])
            ranks_at[lines].append(snapshot.rank)
    stacks = (Stack(tuple(sorted(ranks)), lines) for lines, ranks in ranks_at.items())
    return tuple(sorted(stacks, key=lambda stack: (len(stack.ranks), stack.ranks)))
