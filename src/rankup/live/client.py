"""Finds the jobs on this host, and asks one for its status.

Each `rankup run` listens on an abstract Unix socket, which needs no disk and goes with its process. It
greets a caller with one line of JSON, its `RunIdentity`, and answers each line with a `JobStatus`.
"""

from __future__ import annotations

import json
import os
import re
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from rankup import records
from rankup.errors import UsageError
from rankup.live.status import JobStatus, RunIdentity
from rankup.phrases import count

T = TypeVar("T")

_LISTED = re.compile(rb" @(rankup-status-(\d+)-(\d+)-[0-9a-f]+)$", re.MULTILINE)
_GREETING_TIME, _ANSWER_TIME = 2.0, 10.0


class JobEnded(UsageError):
    pass


def new_address() -> str:
    return f"\0rankup-status-{os.geteuid()}-{os.getpid()}-{os.urandom(6).hex()}"


def is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends check the other."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def choose(wanted: str | None) -> str:
    """The address of the job that `wanted` names, or of this user's only job."""
    if sys.platform != "linux":
        raise UsageError("this command needs Linux")
    listed = sorted(set(_LISTED.findall(Path("/proc/net/unix").read_bytes())))
    ours = {f"\0{name.decode()}": int(pid) for name, uid, pid in listed if int(uid) == os.geteuid()}
    found = {address: run for address, pid in ours.items() if (run := _identify(address, pid))}
    matching = _jobs({address: run for address, run in found.items() if not wanted or _is(run, wanted)})
    if len(matching) == 1:
        return next(iter(matching))
    if not found:
        raise UsageError(_no_job(len(listed) - len(ours)))
    problem = (
        "several jobs run on this host. Name one:" if matching else f"no job here is {wanted}. These run:"
    )
    rows = (
        f"  rankup status {run.id or run.pid:<12}  # pid {run.pid}, {run.program}  {run.directory}".rstrip()
        for run in (matching or _jobs(found)).values()
    )
    raise UsageError("\n".join((problem, *rows)))


def ask(address: str) -> JobStatus:
    try:
        with _call(address, _ANSWER_TIME) as (connection, answers):
            _read(answers, RunIdentity)
            connection.sendall(b"status\n")
            return _read(answers, JobStatus)
    except (TimeoutError, BlockingIOError):
        raise UsageError(
            f"rankup has not answered in {_ANSWER_TIME:.0f} s. Is its process stopped?"
        ) from None
    except OSError:
        raise JobEnded("the job has ended. For its outcome: rankup history") from None


def _identify(address: str, pid: int) -> RunIdentity | None:
    try:
        with _call(address, _GREETING_TIME) as (_, answers):
            return _read(answers, RunIdentity)
    except (TimeoutError, BlockingIOError):
        return RunIdentity("", "which does not answer", "", pid)
    except OSError:
        return None


def _is(run: RunIdentity, wanted: str) -> bool:
    directory = run.directory and (os.path.basename(run.directory), os.path.realpath(run.directory))
    return (
        wanted == str(run.pid)
        or (len(wanted) >= 4 and run.id.startswith(wanted))
        or bool(directory and (wanted == directory[0] or os.path.realpath(wanted) == directory[1]))
    )


def _jobs(found: dict[str, RunIdentity]) -> dict[str, RunIdentity]:
    """A host may hold several nodes of one job, as under srun. The first of them stands for it."""
    first: dict[str, str] = {}
    for address, run in sorted(found.items(), key=lambda item: item[1].node):
        first.setdefault(run.id or address, address)
    return {address: found[address] for address in first.values()}


def _no_job(foreign: int) -> str:
    others = f" Other users have {count(foreign, 'node')} here, which only they can ask." if foreign else ""
    return (
        f"no job of yours runs under rankup on this host.{others}\n"
        "For a job that was started without rankup: rankup attach. For past runs: rankup history."
    )


@contextmanager
def _call(address: str, timeout: float) -> Iterator[tuple[socket.socket, BinaryIO]]:
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answers:
        connection.settimeout(timeout)
        connection.connect(address)
        if not is_own_user(connection):
            raise PermissionError
        yield connection, answers


def _read(answers: BinaryIO, kind: type[T]) -> T:
    line = answers.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError
    try:
        answer = json.loads(line)
        if isinstance(answer, str):
            raise UsageError(answer)
        return records.decode(kind, answer)
    except (json.JSONDecodeError, records.RecordError) as error:
        raise UsageError(
            f"the job's answer cannot be read. Is it another release of rankup? {error}"
        ) from None
