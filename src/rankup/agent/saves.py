"""Which saves are in progress, by what a job's processes really do, whatever the library.

A save is a file that is being written and is no log, a file that the job has just written and is now
reading, a helper that was started on such a file, or a rank that is in a function named for saving.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rankup.agent import open_files
from rankup.agent.open_files import BULK, OpenFile
from rankup.host.processes import read_stat
from rankup.job.stacks import Frame

_NEVER_A_SAVE = re.compile(r"\.(log|out|err|wandb|lock|pid|sm|pyc?)(\.[\w-]+)?$|tfevents|/std(out|err)$")
_A_CHECKPOINT = re.compile(r"(checkpoint|ckpt)[^/]*$", re.IGNORECASE)
_SAVING_FUNCTION = re.compile(r"_*(async_)?save(?!_for_|_on_cpu)(_|$)")
_NOT_TEXT = re.compile(rb"[\0-\x06\x0e-\x1a]")
# In bytes a second. No disk or network is this slow.
_TRICKLE = 4096
# The least time over which a rate means anything, and that after which a trickle alone makes a log.
_RATE_TIME, _OLD = 0.5, 60.0
# A helper copies what was saved at most this long before it started.
_JUST_SAVED = 60.0
_MOST_ENTRIES = 256
_STAT_START_TIME = 19


@dataclass(frozen=True)
class Save:
    """`what` names it for the user. `mark` changes whenever it gets on, as it last did `idle` seconds ago."""

    what: str
    mark: tuple[int, ...]
    idle: float = 0.0


@dataclass
class _History:
    """Of one open file. The times are monotonic."""

    opened_at: float
    # Where it stood when it was opened, as far as that is known, and where it stands now.
    start: int
    position: int
    moved_at: float
    # In how many surveys since then the job had finished more collectives.
    steps: int = 0


def is_log(*, is_lines: bool, appends: bool, steps: int, written: int, age: float) -> bool:
    """Each sign also fits some kind of save, so it takes two."""
    trickles = age >= _RATE_TIME and written < _TRICKLE * age
    # The heartbeats lag, so the first step may have come before the file.
    outlasts_steps = steps >= 2 or (trickles and age > _OLD)
    return is_lines + appends + trickles + outlasts_steps >= 2


def saving_function(frames: Sequence[Frame]) -> str:
    """The outermost one, or an empty string."""
    return next((frame.function for frame in frames if _SAVING_FUNCTION.match(frame.function)), "")


def of_rank(rank: int, pid: int, function: str) -> Save:
    """It may be gathering the state, or be between two files, or upload from memory."""
    return Save(f"rank {rank} in `{function}`", (open_files.bytes_moved(pid)[1] // BULK,))


class SaveFinder:
    """Call `survey` now and then, so that `find` knows how long each file has been open. Both block."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, bool], _History] = {}
        self._collectives = 0
        # What was written before the training began is its input. This is on the files' clock.
        self._untrained_at = self._began = time.time()
        self._lock = threading.Lock()

    def survey(self, pids: Collection[int], collectives: int) -> None:
        """`collectives` is how many the ranks have finished."""
        with self._lock:
            if not collectives:
                self._untrained_at = time.time()
            for history in self._files.values():
                history.steps += collectives > self._collectives
            self._collectives = collectives
        self._open_files(pids)

    def find(self, pids: Collection[int], ranks: Collection[int], paused: bool = False) -> list[Save]:
        """`ranks` are the pids of the ranks, among those of the job. It may hang with a file system."""
        # A process that is stopped cannot get on, unless rankup has only `paused` the ranks.
        pids = [pid for pid in pids if (paused and pid in ranks) or read_stat(pid)[:1] != [b"T"]]
        saves = []
        for file, history in self._open_files(pids):
            with contextlib.suppress(OSError):
                saves.append(self._of_file(file, history))
        for pid in _helpers(pids, ranks):
            with contextlib.suppress(OSError, IndexError):
                saves.append(self._of_helper(pid))
        return list(filter(None, saves))

    def _open_files(self, pids: Collection[int]) -> list[tuple[OpenFile, _History]]:
        files = [file for pid in pids if not _loads_data(pid) for file in open_files.of(pid)]
        logs = {file.path for file in files if file.fd == 2}
        found = {
            (file.path, file.is_written): file
            for file in reversed(files)
            if file.path not in logs and not _NEVER_A_SAVE.search(file.path)
        }
        with self._lock:
            self._files = {key: _followed(self._files.get(key), file) for key, file in found.items()}
            return [(file, self._files[key]) for key, file in found.items()]

    def _of_file(self, file: OpenFile, history: _History) -> Save | None:
        # Shared memory, as of a server's queues, is open for writing too.
        if not (file.position or (file.is_written and not file.path.startswith("/dev/shm/"))):
            return None
        status, now = os.stat(file.link), time.monotonic()
        if not stat.S_ISREG(status.st_mode):
            return None
        if not file.is_written:
            is_output = status.st_mtime >= (self._untrained_at if self._collectives else self._began)
            if not is_output or status.st_size < BULK or _is_lines(file.link):
                return None
            return Save(f"the copy of {file.path}", (file.position,), now - history.moved_at)
        # pwrite and mmap leave the position where it is.
        written = file.position - history.start if file.appends else max(file.position, status.st_size)
        is_named_a_save = history.steps < 2 and _A_CHECKPOINT.search(file.path)
        if not is_named_a_save and is_log(
            is_lines=_is_lines(file.link),
            appends=file.appends,
            steps=history.steps,
            written=written,
            age=now - history.opened_at,
        ):
            return None
        mark = (file.position, status.st_size, status.st_blocks, status.st_mtime_ns)
        if _waits_for_a_disk(file.pid):
            return Save(file.path, mark)
        # A file server's clock may be behind, so the position counts too.
        moved = now - history.moved_at if file.position else float("inf")
        return Save(file.path, mark, max(0.0, min(moved, time.time() - status.st_mtime)))

    def _of_helper(self, pid: int) -> Save | None:
        started = _started(pid)
        program, *words = os.fsdecode(open_files.read(pid, "cmdline")).rstrip("\0").split("\0")
        # A shell has its whole command in one word, and curl writes `@FILE`.
        names = dict.fromkeys(words + re.findall(r"""[^\s"'=@;&|<>]+""", " ".join(words)))
        for name in itertools.islice(filter(None, names), _MOST_ENTRIES):
            path = f"/proc/{pid}/root{name}" if name.startswith("/") else f"/proc/{pid}/cwd/{name}"
            if any(max(self._began, started - _JUST_SAVED) <= at <= started for at in _bulk_written(path)):
                mark = sum(open_files.bytes_moved(pid)) // BULK
                return Save(f"{os.path.basename(program)} of {name}", (mark,))
        return None


def _followed(history: _History | None, file: OpenFile) -> _History:
    now = time.monotonic()
    # A position that has gone back is that of the next save under the same name.
    if history is None or file.position < history.position:
        return _History(now, file.position, file.position, now)
    if file.position > history.position:
        history.position, history.moved_at = file.position, now
    return history


def _helpers(pids: Collection[int], ranks: Collection[int]) -> list[int]:
    """Those that are neither a rank nor a fork of one."""
    commands = {open_files.read(pid, "cmdline") for pid in ranks}
    return [pid for pid in pids if open_files.read(pid, "cmdline") not in commands]


def _started(pid: int) -> float:
    """On the files' clock. The kernel rounds it down to a tick, so this is a little later."""
    since_boot = (int(read_stat(pid)[_STAT_START_TIME]) + 2) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot


def _bulk_written(path: str) -> Iterator[float]:
    """When a file was last written, or each file in a directory, if it could be a checkpoint."""
    paths = [path]
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        paths = [entry.path for entry in itertools.islice(entries, _MOST_ENTRIES)]
    for each in itertools.filterfalse(_NEVER_A_SAVE.search, paths):
        with contextlib.suppress(OSError):
            status = os.stat(each)
            if stat.S_ISREG(status.st_mode) and status.st_size >= BULK and not _is_lines(each):
                yield status.st_mtime


def _is_lines(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        start = file.read(4096)
    return (b"\n" in start or b"\r" in start) and not _NOT_TEXT.search(start)


def _loads_data(pid: int) -> bool:
    """torch names its DataLoader workers. What they write is a cache."""
    return open_files.read(pid, "comm") == b"pt_data_worker\n"


def _waits_for_a_disk(pid: int) -> bool:
    """As in a long fsync, during which nothing about the file changes."""
    return any(read_stat(int(thread))[:1] == [b"D"] for thread in os.listdir(f"/proc/{pid}/task"))
