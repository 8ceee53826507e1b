"""Stacks that a rank cannot give: it is stopped, has crashed or holds the interpreter; or a worker's."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sysconfig
import time

from rankup import records
from rankup.host.processes import descendants
from rankup.inprocess import channel, protocol, stack_signal, workers
from rankup.job.stacks import Frame

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_WORKERS_TIME = 0.5


def with_py_spy(pid: int) -> tuple[Frame, ...]:
    """From outside, without pausing the process. Empty if py-spy is missing or not allowed."""
    program = shutil.which("py-spy") or shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    if not program:
        return ()
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=2).stdout)
        main = next((each for each in threads if each["thread_name"] == "MainThread"), threads[-1])
        return tuple(Frame(each["filename"], each["line"], each["name"]) for each in main["frames"][::-1])
    except (OSError, ValueError, LookupError, TypeError, subprocess.TimeoutExpired):
        return ()


def with_faulthandler(pid: int, watching_thread: int, thread: int, dump_fd: int) -> tuple[Frame, ...]:
    """The signal goes to rankup's own thread, so that no system call of the job is interrupted."""
    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    start = os.fstat(dump_fd).st_size
    if not (tgkill and watching_thread) or tgkill(pid, watching_thread, stack_signal.NUMBER):
        return ()
    time.sleep(0.2)
    return read_frames(read_dump(dump_fd, start), thread)


def of_busy_worker(rank_pid: int, agent: str) -> tuple[Frame, ...]:
    """The stack of the rank's first DataLoader worker that is loading. The others run out of work."""
    deadline = time.monotonic() + _WORKERS_TIME
    for pid in descendants(rank_pid):
        if time.monotonic() > deadline:
            break
        frames: tuple[Frame, ...] = ()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_WORKERS_TIME / 2)
            with contextlib.suppress(OSError, EOFError, ValueError):
                connection.connect(workers.address(agent, pid))
                if channel.peer(connection)[0] == pid:
                    stack = records.decode(protocol.WorkerStack, json.loads(channel.read(connection)[0]))
                    frames = tuple(Frame(**frame) for frame in stack["frames"])
        for depth, frame in enumerate(frames):
            # A forked worker's outer frames are those of its parent.
            if frame.function == "fetch" and "/torch/utils/data/" in frame.file:
                return frames[depth:]
    return ()


def read_dump(dump_fd: int, start: int = 0) -> str:
    return os.pread(dump_fd, 1 << 20, start).decode(errors="replace")


def read_frames(dump: str, thread: int) -> tuple[Frame, ...]:
    """One thread's frames from faulthandler's text, which has the innermost first."""
    block = dump.rpartition(f"{thread:x}")[2].partition("\n\n")[0]
    return tuple(Frame(file, int(number), name) for file, number, name in reversed(_FRAME.findall(block)))
