"""Starts one node's ranks, collects their figures, and ends them if they fail or stall."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from rankup import records
from rankup.bench.plan import Plan

# Not `python -m`, under which a file in the current directory could stand in for a module.
_WORKER = "import sys; sys.path[:] = filter(None, sys.path); from rankup.bench.worker import main; main()"
_LOG_TAIL = 64 * 1024
# After a rank has failed, how long the others get to fail in their own words.
_ECHO_SECONDS = 3.0
_START_SECONDS = 60.0


@dataclass(frozen=True)
class RankTask:
    """What one rank is to do. `host` and `port` lead to the store, which rank 0 holds."""

    plan: Plan
    backend: str
    rank: int
    local_rank: int
    ranks: int
    host: str
    port: int


@dataclass(frozen=True)
class SizeResult:
    """One rank's result at one size, or why the plan makes no sense here."""

    seconds: float = 0.0
    wrong: int = 0
    torch: str = ""
    refusal: str = ""
    backend_path: str = ""


@dataclass(frozen=True)
class RankOutput:
    """`status` is None for a rank that had to be ended. `log` is kept only if this node's ranks failed."""

    rank: int
    lines: tuple[SizeResult, ...]
    status: int | None
    log: str


def run_ranks(
    tasks: Sequence[RankTask], env: Mapping[str, str], on_size: Callable[[int], None]
) -> list[RankOutput]:
    """`on_size` is told how many sizes are done."""
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in tasks]
        processes = [_start(stack, task, env, log) for task, log in zip(tasks, logs, strict=True)]
        printed = _collect(processes, tasks[0].plan.timeout, on_size)
        statuses = [process.poll() for process in processes]
        tails = [_tail(log) for log in logs]
    failed = any(status != 0 for status in statuses)
    if not failed:
        sys.stderr.write("".join(tails))  # What NCCL_DEBUG or RANKUP_DEBUG asked for.
    return [
        RankOutput(task.rank, _parse(text), status, tail if failed else "")
        for task, text, status, tail in zip(tasks, printed, statuses, tails, strict=True)
    ]


def _start(
    stack: contextlib.ExitStack, task: RankTask, env: Mapping[str, str], log: IO[bytes]
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-c", _WORKER, json.dumps(records.encode(task))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log,
        env={"OMP_NUM_THREADS": "1", **os.environ, **env},
        start_new_session=True,  # Ctrl-C is for this process, which then ends the ranks.
    )
    stack.enter_context(process)
    stack.callback(process.send_signal, signal.SIGKILL)
    return process


def _collect(
    processes: Sequence[subprocess.Popen[bytes]], timeout: float, on_size: Callable[[int], None]
) -> list[bytes]:
    outputs = [b""] * len(processes)
    # A little longer than the ranks' own timeout, whose message says more than ours could.
    deadline = time.monotonic() + timeout + _START_SECONDS
    failing = False
    with selectors.DefaultSelector() as selector:
        for index, process in enumerate(processes):
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, index)
        while (now := time.monotonic()) < deadline:
            statuses = [process.poll() for process in processes]
            if None not in statuses and not selector.get_map():
                break
            if any(statuses) and not failing:
                failing, deadline = True, now + _ECHO_SECONDS
            for key, _ in selector.select(0.1):
                if data := os.read(key.fd, 65536):
                    outputs[key.data] += data
                    on_size(min(output.count(b"\n") for output in outputs))
                    deadline = deadline if failing else now + timeout + 2 * _ECHO_SECONDS
                else:
                    selector.unregister(key.fileobj)
    return outputs


def _parse(output: bytes) -> tuple[SizeResult, ...]:
    lines = []
    for text in output.splitlines():
        with contextlib.suppress(ValueError):  # Something printed while torch was being imported.
            lines.append(records.decode(SizeResult, json.loads(text)))
    return tuple(lines)


def _tail(log: IO[bytes]) -> str:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), _LOG_TAIL, max(size - _LOG_TAIL, 0)).decode(errors="replace")
