"""The run directory: private to the user, bounded in size, and never a reason for a job to fail."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
import threading
import time
import traceback
import weakref
from functools import partial
from pathlib import Path

from rankup.agent import notes, secrets
from rankup.agent.nccl_logs import NcclLogs
from rankup.host.background import Writer, patiently
from rankup.job.failures import EXITS_LOG, Excerpt
from rankup.live.places import default_run_dir
from rankup.report import Report

PART_LIMIT = 4 << 20
KEPT_RUNS, KEPT_ATTEMPTS = 20, 20
_TAIL_LIMIT = 16 << 10
_RUN_NAME = re.compile(r"\d{8}-\d{6}-.+")
_LOCK_NAME = ".running"
INTERNAL_ERRORS = "rankup-errors.txt"
_MOST_TRACEBACKS = 20


class Log:
    """A log that keeps its start and its end: NAME.start.log, NAME.previous.log and NAME.log.

    No method waits for the disk. The tail is in memory too, for the report.
    """

    def __init__(self, directory: Path | None, name: str, writer: Writer) -> None:
        self._name, self._writer = name, writer
        self._path = directory / f"{name}.log" if directory else None
        self._size = self._lines = self._dropped = 0
        self._tail = b""
        self._lock = threading.Lock()
        # Only the writer's thread uses it.
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        with self._lock:
            self._tail = (self._tail + data[-_TAIL_LIMIT:])[-_TAIL_LIMIT:]
            whole = b"\n[%d bytes are lost here]\n%s" % (self._dropped, data) if self._dropped else data
            is_full = self._size > 0 and self._size + len(whole) > PART_LIMIT
            if self._path and not self._writer.submit(
                partial(self._append, self._path, whole, is_full), len(whole)
            ):
                self._dropped += len(data)
                return
            if is_full:
                self._size = self._lines = 0
            self._size += len(whole)
            self._lines += whole.count(b"\n")
            self._dropped = 0

    def excerpt(self, last: str | None = None) -> Excerpt:
        """The end of the log, or only `last`, which was just written."""
        with self._lock:
            text = self._tail.decode(errors="replace") if last is None else last
            return Excerpt(f"{self._name}.log", max(self._lines - text.count("\n"), 0) + 1, text)

    def close(self) -> None:
        with self._lock:
            self._path = None
            self._writer.submit(self._close_file)

    def _append(self, path: Path, data: bytes, is_full: bool) -> None:
        if is_full and self._fd is not None:
            self._close_file()
            start = path.with_suffix(".start.log")
            path.rename(path.with_suffix(".previous.log") if start.exists() else start)
        if self._fd is None:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        while data:
            data = data[os.write(self._fd, data) :]

    def _close_file(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


class Logs:
    """Those of one attempt. `path` is None if they cannot be kept."""

    def __init__(self, path: Path | None, writer: Writer | None = None) -> None:
        self.path, self._writer = path, writer or _writer_for(path)
        self._logs: dict[str, Log] = {}
        self._first_world = ""
        self.nccl = NcclLogs(_local_directory(self), lambda name, data: self.log(name).write(data))

    def open(self) -> None:
        if self.path:
            self._writer.submit(partial(self.path.mkdir, mode=0o700, exist_ok=True))

    def close(self) -> None:
        """This waits for the disk, but not for one that hangs."""
        self.nccl.close()
        for log in list(self._logs.values()):
            log.close()
        self._writer.wait()

    def log(self, name: str) -> Log:
        return self._logs.setdefault(name, Log(self.path, name, self._writer))

    def of_rank(self, rank: int, world: str) -> Log:
        """Those of the node's first world go by their numbers alone."""
        self._first_world = self._first_world or world
        return self.log(f"rank-{rank}" if world == self._first_world else f"rank-{rank}.{world}")

    def note_exit(self, line: str) -> None:
        """How a process ended, for `explain`."""
        self.log(EXITS_LOG).write(secrets.scrub(line).encode(errors="replace"))


class RunDirectory:
    def __init__(self, parent: Path | None = None) -> None:
        """`path` is None if no directory could be made, and `problem` says why."""
        self.path: Path | None = None
        self.problem = ""
        self._kept: list[Path] = []
        self._tracebacks: set[str] = set()
        parent = (parent or default_run_dir()).absolute()
        self._host = socket.gethostname()
        try:
            self.path, lock = patiently(partial(self._make, parent))
        except OSError as error:
            self.problem = f"{parent}: {error.strerror}"
        else:
            # Some network file systems have no locks. Old runs then stay, since none is known to be over.
            with contextlib.suppress(OSError):
                patiently(partial(self._lock_and_remove_old_runs, lock, parent))
        # One for all attempts, so that a disk which hangs costs one backlog.
        self.writer = _writer_for(self.path)

    def logs(self, attempt: int | None) -> Logs:
        """With no number, for a job that has only one attempt."""
        return Logs(self.path / f"attempt-{attempt}" if self.path and attempt else self.path, self.writer)

    def keep(self, logs: Logs, report: Report) -> None:
        """An attempt is over. The first and the latest keep their evidence."""
        if not logs.path:
            return
        text = json.dumps(secrets.scrubbed(report).to_dict(), indent=2)
        self.writer.submit(partial((logs.path / "report.json").write_text, text), len(text))
        self._kept.append(logs.path)
        if len(self._kept) > KEPT_ATTEMPTS:
            self.writer.submit(partial(shutil.rmtree, self._kept.pop(1), ignore_errors=True))

    def keep_traceback(self, error: BaseException) -> Path | None:
        """Of a fault in rankup itself; each different one once. Returns where it goes, without waiting."""
        if not self.path:
            return None
        path = self.path / INTERNAL_ERRORS
        places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        key = repr((error.args, places))

        def write() -> None:
            text = "".join(traceback.format_exception(error))  # it reads the source files
            with contextlib.suppress(OSError), path.open("a", errors="replace") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}\n{secrets.scrub(text)}\n")

        if key not in self._tracebacks and len(self._tracebacks) < _MOST_TRACEBACKS:
            self._tracebacks.add(key)
            writer = threading.Thread(target=write, name="rankup-errors", daemon=True)
            writer.start()
            atexit.register(writer.join, 1.0)
        return path

    def facts(self) -> dict[str, str]:
        # Scripts read it under this name.
        return {"run folder": str(self.path)} if self.path else {}

    def _make(self, parent: Path) -> tuple[Path, int]:
        """The directory, and its lock file."""
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = Path(tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{self._host}-", dir=parent))
        return path, os.open(path / _LOCK_NAME, os.O_WRONLY | os.O_CREAT, 0o600)

    def _lock_and_remove_old_runs(self, own_lock: int, parent: Path) -> None:
        fcntl.flock(own_lock, fcntl.LOCK_EX)
        # Hosts may share a home directory, and each clears up after itself alone.
        ours = [
            run for run in parent.iterdir() if _RUN_NAME.match(run.name) and run.name[16:-9] == self._host
        ]
        for run in sorted(ours)[:-KEPT_RUNS]:
            with contextlib.suppress(OSError), (run / _LOCK_NAME).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(run)


def _writer_for(path: Path | None) -> Writer:
    return Writer(lambda why: notes.say(f"logs in {path} are being dropped: {why}. The job is not affected."))


def _local_directory(owner: object) -> Path | None:
    """It goes with its owner, at the latest."""
    try:
        path = tempfile.mkdtemp(prefix="rankup-nccl-")
    except OSError:
        return None
    weakref.finalize(owner, shutil.rmtree, path, ignore_errors=True)
    return Path(path)
