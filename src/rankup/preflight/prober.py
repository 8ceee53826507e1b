"""A node's handle on its probe process: starts trials, follows their ranks, and reads their logs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankup import records
from rankup.host import libnccl, processes, shm
from rankup.preflight.messages import STAGES, RankResult, Runtime, Trial, TrialProgress
from rankup.report import Link

# A first import from a network file system can take minutes.
IMPORT_TIMEOUT = 240.0
_STOP_TIMEOUT = 30.0
_LOGGED_RANKS, _LOG_LINES, _LINE_LENGTH, _LOG_BYTES = 2, 60, 400, 1 << 20
_EDGE = re.compile(r"(\d{1,7})\[\w+\] -> (\d{1,7})\[\w+\] (?:\[send\] )?via (\w+/[A-Za-z]+)")
_TELLING = re.compile(r"NCCL (WARN|DIAG|ATTN)|NCCL version|Using|Init (START|COMPLETE)|Channel 00.* via ")


class ProbeError(Exception):
    """The probe cannot run, which says nothing about the job."""


class Prober:
    """Starts importing torch at once. Use it from one thread, which must outlive it."""

    program = Path(__file__).with_name("probe.py")

    def __init__(self, python: str) -> None:
        self._runtime: Runtime | None = None
        self._broken = ""
        self._unread = b""
        self._trial, self._events, self._stopped = -1, 0, True
        self._ranks: dict[int, RankResult] = {}
        with contextlib.ExitStack() as cleanup:
            self._directory = Path(tempfile.mkdtemp(prefix="rankup-probe-"))
            cleanup.callback(shutil.rmtree, self._directory, ignore_errors=True)
            # It listens before any rank starts, so none is refused and backs off.
            with (
                socket.create_server(("127.0.0.1", 0), backlog=4096) as store,
                self._own_log.open("wb") as log,
            ):
                self.store_port: int = store.getsockname()[1]
                self._process = subprocess.Popen(
                    [python, str(self.program), str(store.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    pass_fds=[store.fileno()],
                    start_new_session=True,
                    # A pool of threads would not survive the fork.
                    env={
                        **os.environ,
                        "OMP_NUM_THREADS": "1",
                        "OPENBLAS_NUM_THREADS": "1",
                        "MKL_NUM_THREADS": "1",
                    },
                )
            cleanup.pop_all()
        self._segments = shm.Segments()

    def runtime(self) -> Runtime:
        self._follow(lambda: self._runtime is not None, IMPORT_TIMEOUT)
        if self._runtime is None:
            raise ProbeError(f"torch was still importing after {IMPORT_TIMEOUT:.0f} s")
        return self._runtime

    def start(
        self,
        trial: Trial,
        ranks: Sequence[int],
        world: int,
        store: tuple[str, int],
        env: Mapping[str, str | None],
        limits: Mapping[int, int],
    ) -> None:
        if not self._stopped:  # another node's trouble cut the last trial short
            self.stop(with_logs=False)
        self._trial, self._stopped = trial.number, False
        self._ranks = {rank: RankResult(rank, "store") for rank in ranks}
        self._send(
            {
                **records.encode(trial),
                "trial": trial.number,
                "ranks": list(ranks),
                "world": world,
                "store": store,
                "env": dict(env),
                "limits": list(limits.items()),
                "logs": str(self._directory / str(trial.number)),
            }
        )

    def poll(self, timeout: float) -> TrialProgress:
        """Wait for the trial to end here, but no longer than `timeout`."""
        self._follow(lambda: self._progress().failed or self._progress().stage == "done", timeout)
        # NCCL writes its log all through a long set-up, which shows that it has not hung.
        written = sum(path.stat().st_size for path in self._directory.glob(f"{self._trial}.*.nccl"))
        return replace(self._progress(), activity=self._events + written)

    def stop(self, with_logs: bool) -> list[RankResult]:
        """Kill the ranks, and wait until they have let go of their GPUs."""
        results = sorted(self._ranks.values(), key=lambda rank: (not rank.error, STAGES.index(rank.stage)))
        self._send(None)
        self._follow(lambda: self._stopped, _STOP_TIMEOUT)
        self._segments.remove_abandoned()
        if not self._stopped:
            self._broken = "the ranks of an earlier trial are stuck in the kernel, even after SIGKILL"
        return [
            self._with_log(rank, with_logs and place < _LOGGED_RANKS) for place, rank in enumerate(results)
        ]

    def close(self) -> None:
        ranks = processes.descendants(self._process.pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
        processes.wait_until_gone(ranks, timeout=5)
        self._segments.remove_abandoned()
        shutil.rmtree(self._directory, ignore_errors=True)

    @property
    def _own_log(self) -> Path:
        return self._directory / "probe.log"

    def _progress(self) -> TrialProgress:
        ranks = self._ranks.values()
        return TrialProgress(
            min((rank.stage for rank in ranks), key=STAGES.index), 0, any(rank.error for rank in ranks)
        )

    def _send(self, request: object) -> None:
        assert self._process.stdin
        # If the probe has died, its events say so.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def _follow(self, until: Callable[[], bool], timeout: float) -> None:
        assert self._process.stdout
        deadline = time.monotonic() + timeout
        readable = select.poll()
        readable.register(self._process.stdout, select.POLLIN)
        while not self._broken and not until() and readable.poll(max(deadline - time.monotonic(), 0) * 1000):
            data = self._process.stdout.read(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                # A sitecustomize may print before the probe takes over its output.
                with contextlib.suppress(ValueError):
                    self._take(records.decode(dict[str, Any], json.loads(line)))
            if not data:
                self._broken = f"the probe died: {''.join(_lines(self._own_log)[-1:]) or 'it said nothing'}"
        if self._broken:
            raise ProbeError(self._broken)

    def _take(self, event: dict[str, Any]) -> None:
        if "runtime" in event:
            self._runtime = _with_real_library(records.decode(Runtime, event["runtime"]))
        elif "broken" in event:
            self._broken = f"torch cannot be imported ({event['broken']})"
        elif "stopped" in event:
            self._stopped = True
        elif event.pop("trial", None) == self._trial and not self._ranks[event["rank"]].error:
            self._ranks[event["rank"]] = replace(self._ranks[event["rank"]], **event)
            self._events += 1

    def _with_log(self, result: RankResult, keep_lines: bool) -> RankResult:
        stem = self._directory / f"{self._trial}.{result.rank}"
        nccl = _lines(Path(f"{stem}.nccl"))
        edges = filter(None, map(_EDGE.search, nccl))
        links = tuple(dict.fromkeys(Link(int(edge[1]), int(edge[2]), edge[3]) for edge in edges))
        if not keep_lines:
            return replace(result, links=links)
        # Retries can fill a log, so keep how it began, how it ended and what torch made of it.
        telling = [line for line in nccl[:-10] if _TELLING.search(line)][: _LOG_LINES // 2]
        return replace(result, links=links, log=(*telling, *nccl[-10:], *_lines(Path(f"{stem}.out"))[-20:]))


def _with_real_library(runtime: Runtime) -> Runtime:
    """torch reports the NCCL that it was built with, even when another has been loaded."""
    if runtime.nccl and runtime.nccl.path and (real := libnccl.identify(runtime.nccl.path)).version:
        return replace(runtime, nccl=real)
    return runtime


def _lines(path: Path) -> list[str]:
    try:
        with path.open(errors="replace") as file:
            return [line[:_LINE_LENGTH] for line in file.read(_LOG_BYTES).splitlines() if line.strip()]
    except OSError:
        return []
