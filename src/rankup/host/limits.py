"""The resource limits that a job inherits, and the room in /dev/shm."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

UNLIMITED = 2**63 - 1
RESOURCES = {"nofile": resource.RLIMIT_NOFILE, "memlock": resource.RLIMIT_MEMLOCK}
_CAP_IPC_LOCK = 14
# The map of user ids outside any user namespace.
_EVERY_USER = ["0", "0", "4294967295"]


@dataclass(frozen=True)
class Limit:
    soft: int = UNLIMITED
    hard: int = UNLIMITED


@dataclass(frozen=True)
class SharedMemory:
    """Sizes in bytes."""

    size: int
    free: int


def read(name: str) -> Limit:
    """The limit `name`, a key of RESOURCES."""
    soft, hard = resource.getrlimit(RESOURCES[name])
    return Limit(*(UNLIMITED if value == resource.RLIM_INFINITY else value for value in (soft, hard)))


def may_lock_any_memory(root: Path = Path("/")) -> bool:
    """Linux skips the memlock limit for CAP_IPC_LOCK, unless that is held only in a user namespace."""
    with contextlib.suppress(OSError):
        held = re.search(r"^CapEff:\s*(\w+)", (root / "proc/self/status").read_text(), re.MULTILINE)
        if held and int(held[1], 16) >> _CAP_IPC_LOCK & 1:
            return (root / "proc/self/uid_map").read_text().split() == _EVERY_USER
    return False


def for_setrlimit(value: int) -> int:
    return resource.RLIM_INFINITY if value == UNLIMITED else value


def shared_memory(root: Path = Path("/")) -> SharedMemory:
    directory = root / "dev/shm"
    if not os.access(directory, os.W_OK):
        return SharedMemory(0, 0)
    stats = os.statvfs(directory)
    if not stats.f_blocks:  # a tmpfs mounted with size=0 has no limit
        return SharedMemory(UNLIMITED, UNLIMITED)
    return SharedMemory(stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize)
