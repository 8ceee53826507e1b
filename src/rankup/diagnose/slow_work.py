"""Where a late rank spends time that its peers do not."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankup.diagnose.slow_samples import RARE
from rankup.job.profiles import Activity, Spent, Suspect

# Standard errors within which chance may have put a share.
PLAUSIBLE = 2.0
_WORK = (Activity.LOADER, Activity.GC, Activity.CODE)


@dataclass(frozen=True)
class ExtraWork:
    """A share of the rank's time with its standard error, and where most of it goes."""

    share: float
    error: float
    activity: Activity = Activity.CODE
    place: str = ""
    # Whether its peers hardly ever are at that place.
    is_its_own: bool = False
    # The most that more samples may yet show.
    at_most: float = 1.0

    @property
    def is_code_of_its_own(self) -> bool:
        return self.activity is Activity.CODE and self.is_its_own


def extra_work(suspect: Suspect, *, with_gpu: bool) -> ExtraWork:
    """Over all its work, as when it is slow everywhere, or over the places that stand out, if that is more.

    With a GPU the peers may wait at any line, and so seem to work all the time as well. `with_gpu` says that
    a longer wait for its GPU is the rank's own doing.
    """
    own, theirs = (
        {(each.activity, each.place): each.samples / suspect.samples for each in spent}
        for spent in (suspect.spent, suspect.peers_spent)
    )

    def over(places: Sequence[tuple[Activity, str]]) -> tuple[float, float]:
        mine, others = (min(sum(side.get(each, 0.0) for each in places), 1.0) for side in (own, theirs))
        return mine - others, math.sqrt((mine * (1 - mine) + others * (1 - others)) / suspect.samples)

    work = [place for place in own | theirs if place[0] in _WORK]
    # Only where the peers wait too: a rank that alone reads its loss just waits sooner than they do.
    gpu = [place for place in own if place[0] is Activity.GPU and theirs.get(place, 0.0) > own[place] / 3]
    by_place = {place: over([place]) for place in (*work, *(gpu if with_gpu else ()))}
    outstanding = [place for place, (more, error) in by_place.items() if more > PLAUSIBLE * error + RARE]
    share, error = max(over(work), over(outstanding), key=lambda each: each[0] - PLAUSIBLE * each[1])
    doing, place = max(outstanding, key=by_place.__getitem__, default=(Activity.CODE, ""))
    is_its_own = bool(outstanding) and theirs.get((doing, place), 0.0) < own[doing, place] / 5
    at_most = max(more + by for more, by in (over(work), (share, error), *by_place.values()))
    return ExtraWork(share, error, doing, place, is_its_own, at_most)


def add_up(weighted: Iterable[tuple[Sequence[Spent], float]]) -> tuple[Spent, ...]:
    sums: defaultdict[tuple[Activity, str], float] = defaultdict(float)
    for spent, weight in weighted:
        for each in spent:
            sums[each.activity, each.place] += each.samples * weight
    return tuple(Spent(doing, place, round(samples, 1)) for (doing, place), samples in sums.items())
