"""How far each rank got, and where it stands, as the report shows them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from rankup.diagnose import activity
from rankup.job.stacks import Frame
from rankup.job.state import RankSnapshot
from rankup.report import Rank, Stack

_MOST_FRAMES = 12


def progress(snapshot: RankSnapshot) -> Rank:
    running = snapshot.state == "running"
    call = activity.blocked_in(snapshot.frames) if running else ""
    if snapshot.collectives:
        count = sum(each.number for each in snapshot.latest.values())
        phase, step = f"collective {count}", 3 + count
    elif call in (activity.RENDEZVOUS, activity.INIT):
        phase, step = call, 1 if call == activity.RENDEZVOUS else 2
    elif snapshot.joined:
        phase, step = "after init", 3
    else:
        phase, step = "importing" if activity.is_importing(snapshot.frames) else "before init", 0
    return Rank(snapshot.rank, snapshot.host, phase if running else f"{snapshot.state}, {phase}", step)


def group_stacks(snapshots: Iterable[RankSnapshot]) -> tuple[Stack, ...]:
    """Identical stacks as one, the rarest first: that is usually where the fault is."""
    ranks_at = defaultdict(list)
    for snapshot in snapshots:
        if lines := _lines(snapshot.frames):
            if snapshot.worker_frames:
                lines += ("(in a DataLoader worker)", *_lines(snapshot.worker_frames))
            ranks_at[lines].append(snapshot.rank)
    stacks = (Stack(tuple(sorted(ranks)), lines) for lines, ranks in ranks_at.items())
    return tuple(sorted(stacks, key=lambda stack: (len(stack.ranks), stack.ranks)))


def _lines(frames: tuple[Frame, ...]) -> tuple[str, ...]:
    shown = [frame for frame in frames if frame.is_users] or frames[-1:]
    return tuple(f"{frame.function} ({frame.file}:{frame.line})" for frame in shown[-_MOST_FRAMES:])
