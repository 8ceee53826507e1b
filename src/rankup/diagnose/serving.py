"""Whether the stack of a server's rank waits for the next request, or waits to be told of it."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence

from rankup.diagnose import activity
from rankup.job.collectives import Collective
from rankup.job.snapshots import Stance
from rankup.job.stacks import Frame

# By the end of a file's path, the functions that wait for something to do.
_WAITS = {
    "/queue.py": ("get",),
    "/multiprocessing/queues.py": ("get",),
    "/multiprocessing/connection.py": ("recv", "recv_bytes", "poll", "accept"),
    "/socket.py": ("accept",),
    "/socketserver.py": ("serve_forever", "handle_request"),
    "/asyncio/base_events.py": ("_run_once",),
}
# These also run the work, so they wait only as the innermost frame. uvloop has no frames of its own.
_LOOPS = {
    "/ray/_private/worker.py": ("main_loop",),
    "/concurrent/futures/thread.py": ("_worker",),
    "/asyncio/runners.py": ("run",),
    "/threading.py": ("run",),
    "/zmq/sugar/poll.py": ("poll",),
    "/zmq/sugar/socket.py": ("recv_multipart", "recv_pyobj", "recv_json", "recv_string"),
}
_READS_A_PROMPT = re.compile(r"(?<![\w.])input\(|\bstdin\b")
# What vLLM's loop calls between two requests.
_BETWEEN_CALLS = {"dequeue", "spin_until_readable", "poll_kv_transfers", "next_kv_transfer_poll_time"}
_LOADS_DATA = {"__next__", "__iter__", "__getitem__"}
_TRAINING = re.compile(r"(?:^|_)(?:train|trainer|training|pretrain|finetune|fit)(?:_|\.py$|$)")
_RECEIVES = re.compile(r"broadcast|recv|scatter")


def stance(frames: Sequence[Frame], pending: Sequence[Collective] = (), trains: bool = False) -> Stance:
    """`trains` is whether the process is known to."""
    if awaits_request(frames, trains):
        return "awaits"
    call = pending[0].operation if pending else activity.blocked_in(frames)
    return "follows" if _RECEIVES.match(call) else "works"


def awaits_request(frames: Sequence[Frame], trains: bool) -> bool:
    """A rank that trains waits for its data in just the same way, and that is a stall."""
    for caller, callee in itertools.pairwise(frame for frame in frames if frame.is_users):
        if caller.function == "worker_busy_loop":
            return callee.function in _BETWEEN_CALLS
    if not frames or not _waits_for_input(frames):
        return False
    # With none of the script's frames, it is a Ray worker between two calls.
    in_the_script = any(
        (frame.is_users and "/ray/_private/" not in frame.file) or frame.file in ("<string>", "<stdin>")
        for frame in frames
    )
    return not (in_the_script and (trains or any(map(_suggests_training, frames))))


def _waits_for_input(frames: Sequence[Frame]) -> bool:
    if _is_among(frames[-1], _LOOPS) or (frames[-1].is_users and _READS_A_PROMPT.search(frames[-1].source)):
        return True
    inner = itertools.takewhile(lambda frame: not frame.is_users, reversed(frames))
    return any(_is_among(frame, _WAITS) for frame in inner) and "/torch/" not in frames[-1].file


def _is_among(frame: Frame, table: dict[str, tuple[str, ...]]) -> bool:
    return any(frame.function in names and frame.file.endswith(file) for file, names in table.items())


def _suggests_training(frame: Frame) -> bool:
    names = (frame.function, os.path.basename(frame.file))
    return frame.function in _LOADS_DATA or any(map(_TRAINING.search, names))
