"""The process tree, from /proc. The subreaper imports this, so it needs the standard library alone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterable


def every() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(ancestor: int) -> list[int]:
    """The live processes below `ancestor`, parents first."""
    children: dict[int, list[int]] = {}
    for pid in every():
        if (stat := read_stat(pid)) and stat[0] != b"Z":
            children.setdefault(int(stat[1]), []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def all_have_signal(pids: Iterable[int], number: int) -> bool:
    """Whether it is pending or ignored in each of these stopped processes that is still there."""
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
            masks = [int(row.split()[1], 16) for row in status if row.startswith((b"ShdPnd", b"SigIgn"))]
            if not any(mask >> (number - 1) & 1 for mask in masks):
                return False
    return True


def read_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on; none if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()
    except OSError:
        return []


def wait_until_gone(pids: Collection[int], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while any(read_stat(pid)[:1] not in ([], [b"Z"]) for pid in pids) and time.monotonic() < deadline:
        time.sleep(0.005)
