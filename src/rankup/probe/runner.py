"""A node's handle on its probe: starts a task's ranks, follows them, reads their logs and kills them."""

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
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankup import records
from rankup.host import libnccl, processes, shm
from rankup.probe.messages import STAGES, ProbeProgress, ProbeStatus, ProbeTask, Runtime, Stage

_STOP_TIMEOUT = 30.0
_LOG_BYTES, _LATELY = 1 << 20, 1 << 14
_FAILED_TRANSFER = re.compile(r"^.*NCCL WARN NET/IB ?: Got completion from peer.*", re.MULTILINE)
# A pool of threads would not survive the fork.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class ProbeError(Exception):
    """The probe cannot run, which says nothing about the job."""


class ProbeRunner:
    """Starts importing torch at once. Use it from one thread, which must outlive it."""

    program = Path(__file__).with_name("probe.py")

    def __init__(
        self, python: str, env: Mapping[str, str | None] | None = None, store: socket.socket | None = None
    ) -> None:
        """`env` changes what the probe starts with. Its store listens on `store`, or else on loopback."""
        self.bundled_nccl = ""
        self._runtime: Runtime | None = None
        self._broken = ""
        self._unread = b""
        self._task, self._events, self._stopped = -1, 0, True
        self._ranks: dict[int, ProbeStatus] = {}
        self._answers: dict[int, Any] = {}
        # The end of each rank's NCCL log.
        self._tails: dict[int, str] = {}
        with contextlib.ExitStack() as cleanup:
            self._directory = Path(tempfile.mkdtemp(prefix="rankup-probe-", dir=(env or {}).get("TMPDIR")))
            cleanup.callback(shutil.rmtree, self._directory, ignore_errors=True)
            with store.dup() if store else listen_locally() as listener, self._own_log.open("wb") as log:
                self.store_port: int = listener.getsockname()[1]
                self._process = subprocess.Popen(
                    [python, str(self.program), str(listener.fileno()), str(self._directory)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                    env={
                        name: value
                        for name, value in {**os.environ, **(env or {}), **_ONE_THREAD}.items()
                        if value is not None
                    },
                )
            cleanup.pop_all()
        self._segments = shm.Segments()

    def runtime(self, timeout: float) -> Runtime:
        self._follow(lambda: self._runtime is not None, timeout)
        if self._runtime is None:
            raise ProbeError(f"torch was still importing after {timeout:.0f} s")
        return self._runtime

    def start(self, task: ProbeTask) -> None:
        if not self._stopped:  # another node's trouble cut the last task short
            self.stop()
        self._task, self._stopped = task.number, False
        self._ranks = {rank: ProbeStatus(rank) for rank in task.ranks}
        self._send(records.encode(task))

    def poll(self, timeout: float) -> ProbeProgress:
        """Wait for the task to end here, but no longer than `timeout`."""
        self._follow(lambda: self._progress().failed or self._progress().stage == "done", timeout)
        tails = {rank: _read_end(self._nccl_log(rank), _LATELY) for rank in self._ranks}
        # NCCL writes its log all through a long set-up, which shows that it has not hung. A retry does not.
        for rank, tail in tails.items():
            if tail != self._tails.get(rank, "") and "retrying" not in tail.rstrip().rpartition("\n")[2]:
                self._events += 1
        self._tails = tails
        transfer_failed = any(map(self.failed_transfer, self._ranks))
        return replace(self._progress(), activity=self._events, transfer_failed=transfer_failed)

    def ask(self, orders: Mapping[int, object], timeout: float) -> dict[int, Any]:
        """Give these ranks an order each, and wait for their answers."""

        def ended() -> list[ProbeStatus]:
            return [rank for rank in self._ranks.values() if rank.error or rank.stage == "done"]

        self._answers = {}
        if orders:
            self._send({"orders": records.encode(orders)})
        self._follow(lambda: len(self._answers) == len(orders) or bool(ended()), timeout)
        for rank in ended():
            raise ProbeError(f"rank {rank.rank} has ended: {rank.error}".removesuffix(": "))
        for late in orders.keys() - self._answers.keys():
            raise ProbeError(f"rank {late} gave no answer within {timeout:.0f} s")
        return self._answers

    def failed_transfer(self, rank: int) -> str:
        """The line with which NCCL had lately reported one, at the last `poll`."""
        found = _FAILED_TRANSFER.search(self._tails.get(rank, ""))
        return found[0] if found else ""

    def ranks(self) -> list[ProbeStatus]:
        """As of the last `poll`. Ask before any node stops, since ranks fail when their peers are killed."""
        return list(self._ranks.values())

    def output(self, rank: int) -> str:
        """The end of what the rank has printed."""
        return _read_end(self._directory / f"{self._task}.{rank}.out")

    def nccl_log(self, rank: int) -> str:
        """The start of NCCL's log, if the task captures it."""
        with contextlib.suppress(OSError), self._nccl_log(rank).open(errors="replace") as file:
            return file.read(_LOG_BYTES)
        return ""

    def stop(self) -> None:
        """Kill the ranks, and wait until they have let go of their GPUs."""
        self._send(None)
        self._follow(lambda: self._stopped, _STOP_TIMEOUT)
        self._segments.remove_abandoned()
        if not self._stopped:
            self._broken = "the ranks of an earlier test are stuck in the kernel, even after SIGKILL"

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

    def _nccl_log(self, rank: int) -> Path:
        return self._directory / f"{self._task}.{rank}.nccl"

    def _progress(self) -> ProbeProgress:
        ranks = self._ranks.values()
        stage: Stage = min((rank.stage for rank in ranks), key=STAGES.index, default="done")
        return ProbeProgress(stage, 0, any(rank.error for rank in ranks))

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
        while not self._broken:
            # Once `until` holds, what has already arrived is still read.
            if not readable.poll(0 if until() else max(deadline - time.monotonic(), 0) * 1000):
                break
            data = self._process.stdout.read(1 << 16)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                # A sitecustomize may print before the probe takes over its output.
                with contextlib.suppress(ValueError):
                    self._take(records.decode(dict[str, Any], json.loads(line)))
            if not data and not self._broken:
                last_line = _read_end(self._own_log).strip().rpartition("\n")[2][:400]
                self._broken = f"the probe died: {last_line or 'it said nothing'}"
        if self._broken:
            raise ProbeError(self._broken)

    def _take(self, event: dict[str, Any]) -> None:
        if "runtime" in event:
            self._runtime = _with_real_library(records.decode(Runtime, event["runtime"]))
        elif "bundled_nccl" in event:
            self.bundled_nccl = event["bundled_nccl"]
        elif "broken" in event:
            self._broken = f"torch cannot be imported ({event['broken']})"
        elif "stopped" in event:
            self._stopped = True
        elif "answer" in event:
            if event["task"] == self._task:
                self._answers[event["rank"]] = event["answer"]
        elif event.pop("task", None) == self._task and not (status := self._ranks[event["rank"]]).error:
            if "result" in event:
                event["results"] = (*status.results, event.pop("result"))
            self._ranks[status.rank] = replace(status, **event)
            self._events += 1


def listen_locally() -> socket.socket:
    """A store listens before any rank starts, so that none is refused and backs off."""
    return socket.create_server(("127.0.0.1", 0), backlog=4096)


def _with_real_library(runtime: Runtime) -> Runtime:
    """torch reports the NCCL that it was built with, even when another has been loaded."""
    if runtime.nccl and runtime.nccl.path and (real := libnccl.identify(runtime.nccl.path)).version:
        return replace(runtime, nccl=real)
    return runtime


def _read_end(path: Path, size: int = _LOG_BYTES) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - size, 0))
        return file.read(size).decode(errors="replace")
    return ""
