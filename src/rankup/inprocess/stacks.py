"""The stacks of this process's threads."""

from __future__ import annotations

import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from . import counters, protocol, recorders, serving
from .threads import current_frames

_MOST_FRAMES = 40
_WAITS_FOR_THREADS = ("_shutdown", "join")
_LIBRARIES = ("/torch/", "/typing_extensions.py", "/rankup/")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_library(file: str) -> bool:
    """Python itself, torch and rankup. A stack is of interest as far as its first frame in none of them."""
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages/" not in file
    return is_standard or any(part in file for part in _LIBRARIES)


def frames(thread: int | None) -> list[protocol.Frame]:
    """The innermost last, with the text of its line."""
    import linecache

    found = [
        protocol.Frame(
            file=each.f_code.co_filename, line=each.f_lineno or 0, function=each.f_code.co_name, source=""
        )
        for each in walk(thread)
    ]
    if found:
        found[0]["source"] = linecache.getline(found[0]["file"], found[0]["line"]).strip()[:200]
    if len(found) > 2 * _MOST_FRAMES:
        del found[_MOST_FRAMES:-_MOST_FRAMES]
    return found[::-1]


def outline(thread: int) -> list[tuple[str, int, str]]:
    """The innermost frames, the innermost first. It reads no file, so every heartbeat can carry it."""
    inner = itertools.islice(walk(thread), _MOST_FRAMES)
    return [(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in inner]


def position(thread: int) -> str:
    frame = current_frames().get(thread)
    return f"{id(frame.f_code)}/{frame.f_lasti}" if frame else ""


def steps(thread: int) -> list[tuple[str, int]]:
    return counters.of_running(each for each in walk(thread) if not is_library(each.f_code.co_filename))


def in_torch_distributed(thread: int) -> bool:
    frame = current_frames().get(thread)
    return frame is not None and "/torch/distributed/" in frame.f_code.co_filename


def is_asleep(thread: int) -> bool:
    return _scheduler_file(thread, "stat").rpartition(") ")[2].startswith("S")


def run_delay(thread: int) -> float:
    """The seconds for which a thread has been ready to run, and had no CPU. 0 if the kernel does not say."""
    fields = _scheduler_file(thread, "schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def _scheduler_file(thread: int, name: str) -> str:
    known = getattr(sys.modules.get("threading"), "_active", {}).get(thread)
    try:
        with open(f"/proc/self/task/{getattr(known, 'native_id', 0)}/{name}", "rb", buffering=0) as file:
            return file.read(200).decode(errors="replace")
    except OSError:
        return ""


def training_thread(joined_by: int, issued: Counter[str]) -> int:
    """Usually the thread that joined the group, but Ray and others train in another.

    `issued` counts the recorded operations by the id of their thread.
    """
    live = [thread for thread in current_frames() if not _waits_for_threads(thread)]
    if joined_by in live and issued[str(joined_by)]:
        return joined_by
    busiest = max(live, key=lambda thread: issued[str(thread)], default=joined_by)
    if issued[str(busiest)]:
        return busiest
    others = [thread for thread in current_frames() if thread in _non_daemons() and thread in live]
    return next(
        filter(in_torch_distributed, live), joined_by if joined_by in live or not others else others[0]
    )


def working_thread(usual: int) -> int:
    """In a server's or Ray's worker, the thread that has a request now. With none, `usual` if it is there."""
    if "ray" not in sys.modules and "vllm" not in sys.modules:
        return usual
    claims = {
        thread: serving.claim_to_work(
            (each.f_code.co_filename, each.f_code.co_name) for each in _outward(frame)
        )
        for thread, frame in current_frames().items()
    }
    best = max(claims, key=lambda thread: (claims[thread], thread == usual))
    return best if claims[best] or usual in claims else sys.modules["threading"].main_thread().ident


def transfer(thread: int | None) -> protocol.Transfer | None:
    """The send or receive that a thread is blocked in. Gloo records none, nor NCCL while it connects."""
    frame, c10d = next(walk(thread), None), recorders.c10d()
    if not (frame and c10d) or frame.f_globals is not vars(c10d):
        return None
    operation = frame.f_code.co_name.lstrip("i")
    if operation not in ("send", "recv"):
        return None
    arguments, name = frame.f_locals, "dst" if operation == "send" else "src"
    group = arguments.get("group") or c10d.GroupMember.WORLD
    peer, in_group = arguments.get(name), arguments.get(f"group_{name}")
    if peer is None and in_group is not None:
        peer = c10d.get_global_rank(group, in_group)
    if peer is None:
        return None
    return protocol.Transfer(operation=operation, group=group.group_name, peer=int(peer))


def others_still_run() -> bool:
    """Whether Python will wait for another thread before it exits."""
    threading = sys.modules.get("threading")
    # By the exit handlers it has waited already, and marked the main thread as stopped.
    return bool(threading and threading.main_thread().is_alive()) and len(_non_daemons()) > 1


def _non_daemons() -> set[int]:
    threading = sys.modules.get("threading")
    return {each.ident for each in threading.enumerate() if not each.daemon} if threading else set()


def _waits_for_threads(thread: int) -> bool:
    return any(
        frame.f_code.co_name in _WAITS_FOR_THREADS and frame.f_code.co_filename.endswith("/threading.py")
        for frame in walk(thread)
    )


def walk(thread: int | None) -> Iterator[FrameType]:
    return _outward(current_frames().get(thread) if thread else None)


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
