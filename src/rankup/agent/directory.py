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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rankup.agent import secrets
from rankup.agent.nccl_logs import NcclLogs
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
    """A log that keeps its start and its end: NAME.start.log, NAME.previous.log and NAME.log."""

    def __init__(self, directory: Path | None, name: str) -> None:
        self._name = name
        self._path = directory / f"{name}.log" if directory else None
        self._fd: int | None = None
        self._size = self._lines = 0
        self._tail = b""
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            self._tail = (self._tail + data[-_TAIL_LIMIT:])[-_TAIL_LIMIT:]
            try:
                self._append(data)
            except OSError:
                # The disk is full. The tail is still in memory, for the report.
                self._path = None
            self._size += len(data)
            self._lines += data.count(b"\n")

    def excerpt(self, last: str | None = None) -> Excerpt:
        """The end of the log, or only `last`, which was just written."""
        with self._lock:
            text = self._tail.decode(errors="replace") if last is None else last
            return Excerpt(f"{self._name}.log", max(self._lines - text.count("\n"), 0) + 1, text)

    def close(self) -> None:
        with self._lock:
            if self._fd is not None:
                os.close(self._fd)
            self._fd = self._path = None

    def _append(self, data: bytes) -> None:
        if not self._path:
            return
        if self._fd is not None and self._size + len(data) > PART_LIMIT:
            os.close(self._fd)
            self._fd, self._size, self._lines = None, 0, 0
            start = self._path.with_suffix(".start.log")
            self._path.rename(self._path.with_suffix(".previous.log") if start.exists() else start)
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(self._fd, data)


class Logs:
    """Those of one attempt. `path` is None if they cannot be kept."""

    def __init__(self, path: Path | None) -> None:
        self.path, self.nccl = path, NcclLogs(path)
        self._logs: dict[str, Log] = {}
        self._writer = ThreadPoolExecutor(1, "rankup-exits")

    def open(self) -> None:
        try:
            if self.path:
                self.path.mkdir(mode=0o700, exist_ok=True)
        except OSError:
            self.path, self.nccl = None, NcclLogs(None)

    def close(self) -> None:
        self._writer.shutdown()
        for log in list(self._logs.values()):
            log.close()
        self.nccl.close_holes()

    def log(self, name: str) -> Log:
        return self._logs.setdefault(name, Log(self.path, name))

    def note_exit(self, line: str) -> None:
        """How a process ended, for `explain`. The lines keep their order, and this does not wait."""
        self._writer.submit(self.log(EXITS_LOG).write, line.encode(errors="replace"))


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
            parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path = Path(
                tempfile.mkdtemp(prefix=f"{time.strftime('%Y%m%d-%H%M%S')}-{self._host}-", dir=parent)
            )
            lock = os.open(self.path / _LOCK_NAME, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            self.path, self.problem = None, f"{parent}: {error.strerror}"
            return
        # Some network file systems have no locks. Old runs then stay, since none is known to be over.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._remove_old_runs(parent)

    def logs(self, attempt: int | None) -> Logs:
        """With no number, for a job that has only one attempt."""
        return Logs(self.path / f"attempt-{attempt}" if self.path and attempt else self.path)

    def keep(self, logs: Logs, report: Report) -> None:
        """An attempt is over. The first and the latest keep their evidence."""
        if not logs.path:
            return
        with contextlib.suppress(OSError):
            (logs.path / "report.json").write_text(json.dumps(secrets.scrubbed(report).to_dict(), indent=2))
        self._kept.append(logs.path)
        if len(self._kept) > KEPT_ATTEMPTS:
            shutil.rmtree(self._kept.pop(1), ignore_errors=True)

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

    def _remove_old_runs(self, parent: Path) -> None:
        # Hosts may share a home directory, and each clears up after itself alone.
        ours = [
            run for run in parent.iterdir() if _RUN_NAME.match(run.name) and run.name[16:-9] == self._host
        ]
        for run in sorted(ours)[:-KEPT_RUNS]:
            with contextlib.suppress(OSError), (run / _LOCK_NAME).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(run)
