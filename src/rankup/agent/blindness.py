"""Says when rankup has long seen no rank of a job, or only some of Ray's, and why if that is known."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from rankup.diagnose import activity
from rankup.inprocess.protocol import is_reconsidered
from rankup.job.events import BlindSpot
from rankup.job.snapshots import RankSnapshot
from rankup.launchers import words
from rankup.launchers.launcher import Launcher
from rankup.phrases import listing

_OUT_OF_SIGHT = {"docker", "podman", "apptainer", "singularity", "enroot", "ssh", "kubectl", "sbatch"}
_ON_EVERY_NODE = "Every node of a Ray cluster needs rankup at the same path, and a route to this host."
# The ranks of a world come through init_process_group together, and then a beat shows them all.
_GRACE = 10.0


class Blindness:
    def __init__(self, launcher: Launcher, changes: Iterable[str], emit: Callable[[BlindSpot], None]) -> None:
        """`changes` are the variables that rankup has set for the job."""
        self._launcher, self._emit, self._began = launcher, emit, time.monotonic()
        self._repair: list[str] = list(filter(is_reconsidered, changes))
        self._has_seen, self._said = False, ""
        # Since when one of Ray's worlds has lacked ranks. Infinite once that has been said.
        self._partial_since: float | None = None

    def look(self, ranks: Sequence[RankSnapshot], uses_ray: bool, patience: float) -> None:
        now = time.monotonic()
        if ranks and self._said and not self._has_seen:
            self._emit(BlindSpot(self._said, is_over=True))
        self._has_seen |= bool(ranks)
        waited = max(self._launcher.starts_within, 2 * patience)
        if not (self._has_seen or self._said) and now - self._began >= waited:
            self._said = (
                f"No rank has been seen in {waited:.0f} s: {self._reason(uses_ray)} "
                "Until one is, no hang is noticed, and --kill-after cannot act."
            )
            self._emit(BlindSpot(self._said))
        if uses_ray and self._repair:
            names, self._repair = listing(self._repair), []
            text = (
                f"If Ray's cluster was already up, its workers lack the repair: set {names} in runtime_env."
            )
            self._emit(BlindSpot(text))
        if uses_ray and self._partial_since != float("inf"):
            self._partial_since = (self._partial_since or now) if _lacks_ranks(ranks) else None
            if self._partial_since and now - self._partial_since > _GRACE:
                self._partial_since = float("inf")
                self._emit(BlindSpot(f"rankup sees only some of Ray's ranks. {_ON_EVERY_NODE}"))

    def _reason(self, uses_ray: bool) -> str:
        argv = self._launcher.argv
        name = words.program(argv)[0] if argv else ""
        if uses_ray:
            return f"no worker of Ray is known to have called init_process_group. {_ON_EVERY_NODE}"
        if flags := words.isolating_flags(argv) if argv else ():
            return f"Python's {listing(flags)} keeps rankup out of the job's processes."
        if name in _OUT_OF_SIGHT or argv[1:3] == ["job", "submit"]:
            return f"what {name} starts is out of rankup's sight. Put `rankup run --` inside that command."
        return "no Python process of the job has a rank's variables, or has called init_process_group."


def _lacks_ranks(ranks: Sequence[RankSnapshot]) -> bool:
    worlds = defaultdict(list)
    for each in ranks:
        if each.owner == "ray":
            worlds[each.world].append(each)
    meeting = (activity.RENDEZVOUS, activity.INIT)
    return any(
        len(seen) < seen[0].world_size
        and all(each.frames and activity.blocked_in(each.frames) not in meeting for each in seen)
        for seen in worlds.values()
    )
