"""A rank's raw samples, summed up on its own node into the few numbers that node 0 needs."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from rankup.diagnose import activity
from rankup.job.profiles import Activity, Arrivals, GpuClock, RankProfile, Spent
from rankup.job.stacks import Frame, users_frame

# A place that takes less of the time than this is not listed.
RARE = 0.02
_MOST_BLOCKS, _MOST_GROUPS, _FEWEST_SAMPLES = 16, 8, 3
_READS_GPU = re.compile(
    r"^(?!.*sleep\().*(\b(float|int|bool)\(|\.(to|cuda|numpy|copy_|nonzero|any|all|isnan|isinf|isfinite)\()"
)
_MARKS = {"extra work": Activity.EXTRA_WORK, "loader": Activity.LOADER, "gc": Activity.GC}


class GroupSamples(msgspec.Struct):
    key: str
    size: int
    # At each of the samples' times.
    begun: list[int]


class StackSamples(msgspec.Struct):
    mark: str
    asleep: bool
    frames: list[tuple[str, int, str, str]]
    count: int


class Samples(msgspec.Struct):
    """As `inprocess.progress.Progress.profile` gives them."""

    times: list[float]
    groups: list[GroupSamples]
    stacks: list[StackSamples]
    run_delay: float = 0.0
    gpu: str = ""
    transfers: bool = False
    partners: tuple[int, ...] | None = None


def summarize(rank: int, samples: Samples, gpu: GpuClock | None = None) -> RankProfile | None:
    """None if there are too few."""
    total = sum(stack.count for stack in samples.stacks)
    if min(total, len(samples.times)) < _FEWEST_SAMPLES or samples.times[-1] <= samples.times[0]:
        return None
    start, seconds = samples.times[0], samples.times[-1] - samples.times[0]
    times = [at - start for at in samples.times]
    groups = [group for group in samples.groups if group.size > 1][:_MOST_GROUPS]
    return RankProfile(
        rank,
        start,
        total,
        _spent(samples, total),
        tuple(each for group in groups if (each := _arrivals(group, times)).times),
        starved=round(min(samples.run_delay / seconds, 1.0), 3),
        on_gpu=bool(samples.gpu),
        gpu=gpu,
        transfers=samples.transfers,
        partners=samples.partners,
    )


def _spent(samples: Samples, total: int) -> tuple[Spent, ...]:
    places: Counter[tuple[Activity, str]] = Counter()
    for stack in samples.stacks:
        frames = [Frame(*frame) for frame in stack.frames]
        doing, frame = _activity(stack, frames, on_gpu=bool(samples.gpu)), users_frame(frames)
        has_place = frame and doing in (Activity.CODE, Activity.LOADER, Activity.GPU)
        places[doing, f"`{frame.function}`, {frame.place}" if frame and has_place else ""] += stack.count
    listed: Counter[tuple[Activity, str]] = Counter()
    for (doing, place), count in places.items():
        listed[doing, place if count >= RARE * total else ""] += count
    return tuple(Spent(doing, place, count) for (doing, place), count in listed.most_common())


def _activity(stack: StackSamples, frames: Sequence[Frame], on_gpu: bool) -> Activity:
    if activity.blocked_in(frames):
        return Activity.WAITING
    if frames and frames[-1].function == "_engine_run_backward":
        # With a GPU another thread does the work, and this one always sleeps.
        if stack.asleep and not on_gpu:
            return Activity.WAITING
    elif on_gpu and not stack.mark and _may_wait_for_gpu(frames):
        return Activity.GPU
    return _MARKS.get(stack.mark, Activity.CODE)


def _may_wait_for_gpu(frames: Sequence[Frame]) -> bool:
    """Generous, since a rank that alone logs its loss comes late, and seems busy, at no cost to the job."""
    printing = any(frame.file.endswith("/torch/_tensor_str.py") for frame in frames)
    return printing or activity.synchronizes(frames) or bool(frames and _READS_GPU.search(frames[-1].source))


def _arrivals(group: GroupSamples, times: Sequence[float]) -> Arrivals:
    """Blocks hold whole powers of two, so that members who choose different sizes can still be compared."""
    count = max(group.begun[-1] - group.begun[0], 0)
    block = 1 << (count // _MOST_BLOCKS).bit_length()
    sums: defaultdict[int, float] = defaultdict(float)
    for (before, done), (after, upto) in itertools.pairwise(zip(times, group.begun, strict=False)):
        # The collectives between two samples are taken to be spread evenly.
        low = max(done, group.begun[0])
        while low < min(upto, group.begun[-1]):
            high = min(upto, (low // block + 1) * block)
            middle = before + (after - before) * ((low + high) / 2 - done) / (upto - done)
            sums[low // block] += middle * (high - low)
            low = high
    first, end = -(-group.begun[0] // block), group.begun[-1] // block
    means = tuple(round(sums[index] / block, 4) for index in range(first, end))
    return Arrivals(group.key, group.size, round(count / times[-1], 3), block, first, means)
