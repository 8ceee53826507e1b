"""From a few seconds of one rank's stacks: where it stands, and whether it moves, waits or does neither."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from rankup.attach import pyspy
from rankup.attach.jobs import RankProcess, has_loaded
from rankup.diagnose import activity, serving
from rankup.inprocess.serving import claim_to_work
from rankup.job.snapshots import Stance
from rankup.job.stacks import Frame
from rankup.job.state import ANY_BACKEND, RankSnapshot

_MAIN_THREAD = "MainThread"
# A rank that spends this share of its time at one line, and none in torch, polls for something.
_POLLING = 0.9
# A stack that changes under the reading comes out wrong now and then.
_AT_REST = 0.98
# CUDA waits by spinning. This share of a core is enough to tell that from sleep on a busy host.
_SPINNING = 0.2
_TRANSFERS = ("send", "recv", "wait()", "a send or receive")
_MOST_WORKERS = 32


@dataclass(frozen=True)
class _Counters:
    """What only grows while a rank trains. A stack alone can look the same at every step."""

    # How often Gloo's workers have woken, which they do for each collective. None without Gloo.
    gloo_wakeups: int | None
    wakeups: int
    cpu_seconds: float


def observe(rank: RankProcess, host: str, seconds: int) -> RankSnapshot:
    """Its `waited` is 0 if it moves, `seconds` if it waits for other ranks, and None if it only stands."""
    process = rank.process
    snapshot = RankSnapshot(rank.rank, host, world_size=rank.world_size, unrecorded=(ANY_BACKEND,))
    try:
        first, before = pyspy.dump(process.pid), _counters(process)
        threads = pyspy.record(process.pid, seconds)
        last, after = pyspy.dump(process.pid), _counters(process)
        status = process.status()
    except psutil.NoSuchProcess:
        status = psutil.STATUS_ZOMBIE
    if status == psutil.STATUS_ZOMBIE:
        return replace(snapshot, state="finished", joined=False, waited=0.0)
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        snapshot = replace(snapshot, state="stopped")
    if not threads:
        return replace(snapshot, answered=False)

    trainer = _training_thread(threads)
    frames = _with_source(trainer.usual, process)
    snapshot = replace(snapshot, frames=frames, worker_frames=_busy_worker(frames, process))
    stances = Counter[Stance]()
    for stack, times in trainer.stacks.items():
        stances[serving.stance(frames if stack == trainer.usual else stack)] += times
    stance, times = stances.most_common(1)[0]
    if snapshot.state == "running" and times >= _AT_REST * stances.total():
        snapshot = replace(snapshot, stance=stance)
    is_main = trainer.name == _MAIN_THREAD
    # Gloo hands a send or receive to no worker, but whoever waits in one sleeps until it is over.
    transfers = is_main and before.gloo_wakeups is not None and activity.blocked_in(frames) in _TRANSFERS
    on_gpu = has_loaded(process, b"/libcuda.so", b"/libamdhip64.so")
    if (
        (_changes_place(trainer) and snapshot.stance != "awaits")
        or any(len(each.stacks) > 1 for each in threads if _runs_backward(each))
        or _counts_on(first, last, trainer)
        or after.gloo_wakeups != before.gloo_wakeups
        or (transfers and not on_gpu and after.wakeups != before.wakeups)
    ):
        return replace(snapshot, waited=0.0)
    spins = is_main and after.cpu_seconds - before.cpu_seconds > _SPINNING * seconds
    in_python = any(each.holds_gil for each in last if each.name == trainer.name)
    waits_for_gpu = on_gpu and spins and not in_python and not activity.is_at_work(frames, on_gpu=True)
    return (
        replace(snapshot, waited=float(seconds)) if activity.is_blocked(frames) or waits_for_gpu else snapshot
    )


def _training_thread(threads: list[pyspy.ThreadSamples]) -> pyspy.ThreadSamples:
    """The main thread, unless another has a server's or Ray's work, or it only waits for other threads."""

    def likelihood(thread: pyspy.ThreadSamples) -> tuple[int, bool, bool, bool]:
        stack = thread.usual
        joins = stack[-1].file.endswith("/threading.py") and any(
            frame.function in ("join", "_shutdown", "result") for frame in stack[-3:]
        )
        in_torch = any("/torch/" in each[-1].file for each in thread.stacks)
        # A thread that Ray lends for a moment is seen in few samples.
        claim = (
            claim_to_work((each.file, each.function) for each in stack)
            if thread.stacks.total() > most / 2
            else 0
        )
        return (
            claim,
            thread.name == _MAIN_THREAD and not joins,
            in_torch,
            any(each.is_users for each in stack),
        )

    most = max(thread.stacks.total() for thread in threads)
    return max(threads, key=likelihood)


def _changes_place(thread: pyspy.ThreadSamples) -> bool:
    places: Counter[tuple[Frame, ...]] = Counter()
    for stack, times in thread.stacks.items():
        # Some waits poll in Python, and are one place all the same.
        polls = activity.blocked_in(stack) or activity.waits_for_loader(stack) or activity.in_debugger(stack)
        places[_down_to_users_frame(stack) if polls else stack] += times
    if len(places) == 1:
        return False
    usual, times = places.most_common(1)[0]
    computes = any("/torch/" in stack[-1].file for stack in places if stack != usual)
    return computes or times < _POLLING * places.total()


def _down_to_users_frame(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    return tuple(itertools.dropwhile(lambda frame: not frame.is_users, reversed(stack)))[::-1]


def _runs_backward(thread: pyspy.ThreadSamples) -> bool:
    """On a GPU the backward pass has a thread of torch's own, which enters Python only for hooks."""
    return not thread.name and any("/torch/" in stack[0].file for stack in thread.stacks)


def _counts_on(
    first: list[pyspy.ThreadDump], last: list[pyspy.ThreadDump], trainer: pyspy.ThreadSamples
) -> bool:
    """Whether a variable of the user's has changed around a wait, which is then not the same wait."""
    counters = [
        [integers for frame, integers in zip(each.frames, each.integers, strict=True) if frame.is_users]
        for each in (*first, *last)
        if each.frames == trainer.usual and each.name == trainer.name
    ]
    return activity.is_blocked(trainer.usual) and any(each != counters[0] for each in counters)


def _counters(process: psutil.Process) -> _Counters:
    gloo, wakeups, cpu_seconds = [], 0, 0.0
    for thread in process.threads():
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/task/{thread.id}/status").read_bytes()
            woken = sum(map(int, re.findall(rb"\nvoluntary_ctxt_switches:\s+(\d+)", status)))
            if status.startswith(b"Name:\tpt_gloo_runloop"):
                gloo.append(woken)
            if thread.id == process.pid:
                wakeups, cpu_seconds = woken, thread.user_time + thread.system_time
    return _Counters(sum(gloo) if gloo else None, wakeups, cpu_seconds)


def _with_source(frames: tuple[Frame, ...], process: psutil.Process) -> tuple[Frame, ...]:
    """The file is read as the rank sees it, which may be in a container."""
    *outer, inner = frames
    path = f"/proc/{process.pid}/{'root' if os.path.isabs(inner.file) else 'cwd'}/{inner.file}"
    text = linecache.getline(path, inner.line) if os.path.isfile(path) else ""
    return (*outer, replace(inner, source=text.strip()[:200]))


def _busy_worker(frames: tuple[Frame, ...], process: psutil.Process) -> tuple[Frame, ...]:
    """The stack of the first DataLoader worker that is loading. The others have run out of work."""
    if not activity.waits_for_loader(frames):
        return ()
    with contextlib.suppress(psutil.Error):
        for worker in process.children(recursive=True)[:_MOST_WORKERS]:
            for thread in pyspy.dump(worker.pid):
                for depth, frame in enumerate(thread.frames):
                    # A forked worker's outer frames are those of its parent.
                    if frame.function == "fetch" and "/torch/utils/data/" in frame.file:
                        return thread.frames[depth:]
    return ()
