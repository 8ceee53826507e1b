"""The part of `fold` that keeps a job's worlds apart, and knows which of them are idle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from rankup.inprocess.protocol import MAIN_WORLD
from rankup.job.attempts import AttemptRecord, Waits
from rankup.job.snapshots import RankSnapshot, together
from rankup.job.state import JobState


def on_waits(attempt: AttemptRecord, node: int, waits: tuple[Waits, ...], at: float) -> None:
    attempt.waits[node] = waits
    if not (attempt.serves or any(each.serves for each in waits)):
        return
    # It stays so while the ranks wind down.
    attempt.serves = any(each.serves for each in attempt.all_waits) or not attempt.worlds
    stances = defaultdict(list)
    for each in attempt.all_waits:
        stances[each.world].append(each.stance)
    was_idle, attempt.idle = (
        attempt.idle,
        frozenset(world for world, each in stances.items() if together(each) == "awaits"),
    )
    idle_at = {**attempt.idle_at, **dict.fromkeys(was_idle | attempt.idle, at)}
    attempt.idle_at = {world: time for world, time in idle_at.items() if world in stances}

    def since_idle(each: Waits) -> Waits:
        """A rank may have waited for hours to be told of the request that has just come."""
        most = at - attempt.idle_at.get(each.world, float("-inf"))
        return replace(each, longest=min(each.longest, most), still=min(each.still, most))

    attempt.waits[node] = tuple(map(since_idle, waits))


def on_snapshots(state: JobState, snapshots: Iterable[RankSnapshot]) -> None:
    found = defaultdict(list)
    # A script that spawns the real ranks may have a rank's variables itself.
    for each in sorted(snapshots, key=lambda each: each.joined):
        found[each.world].append(each)
    failed = {each.world for each in state.attempt.failures}
    needed = {
        name for name, ranks in found.items() if name in failed or not all(each.exited for each in ranks)
    }
    worlds = {
        part: JobState.of(ranks).ranks
        for name in sorted(needed) or list(found)[-1:]
        for part, ranks in _apart(name, found[name]).items()
    }

    def trains(name: str) -> tuple[bool, bool, int, str]:
        some = next(iter(worlds[name].values()))
        return name == MAIN_WORLD, not some.is_an_engines, len(worlds[name]), name

    lead = JobState.of(worlds[max(worlds, key=trains)].values() if worlds else ())
    state.ranks, state.world_size, state.worlds = (
        lead.ranks,
        lead.world_size,
        worlds if len(worlds) > 1 else {},
    )


def _apart(name: str, ranks: list[RankSnapshot]) -> dict[str, list[RankSnapshot]]:
    """Each host may have a world of its own at one port."""
    joined = [each.rank for each in ranks if each.joined and not each.exited]
    if name == MAIN_WORLD or len(set(joined)) == len(joined):
        return {name: ranks}
    parts = defaultdict(list)
    for each in ranks:
        parts[f"{name}@{each.host}"].append(each)
    return parts
