"""Remembers passed trials and proven repairs, so that a job that is started again starts sooner.

Each is kept under a fingerprint of everything that it depended on and that can be read: the boot, GPUs,
interfaces, limits, settings and libraries of every node. A pass is trusted. A repair is only tried first.
Firewalls and links cannot be read, so the network test is never cached.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.machinery
import json
import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rankup import records
from rankup.probe.messages import Runtime
from rankup.report import Check, Finding, Measurement
from rankup.version import __version__

_LIFETIME = 24 * 3600
_VARIABLES = (
    *("NCCL_", "GLOO_", "TORCH_", "CUDA_", "RANKUP_", "FI_", "OFI_", "UCX_", "LD_", "PYTHONPATH"),
    *("RCCL_", "HIP_", "ROCR_", "HSA_"),
)


@dataclass(frozen=True)
class PassedTrial:
    checks: tuple[Check, ...]
    warnings: tuple[Finding, ...]
    measurement: Measurement | None
    over_rdma: bool


@dataclass(frozen=True)
class Pass:
    """`trials` are by backend."""

    runtimes: tuple[Runtime, ...]
    trials: Mapping[str, PassedTrial]


@dataclass(frozen=True)
class LastRepair:
    """`repairs` maps the digest of each one's changes to the nodes that it was limited to, if it was.

    With `swap`, no setting helped and our backend did.
    """

    repairs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    swap: bool = False


T = TypeVar("T", Pass, LastRepair)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(records.encode(value), sort_keys=True).encode()).hexdigest()[:32]


def software(python: str) -> str:
    """Changes with the interpreter, torch, libnccl and the variables that steer them. Empty if unknown."""
    # The first entry is the directory of whatever started us, which the probe does not search.
    torch = importlib.machinery.PathFinder.find_spec("torch", sys.path[1:])
    # `python` and `python3` in one directory are one environment. Where another keeps its torch is unknown.
    if not (torch and torch.origin and _identity(python) == _identity(sys.executable)):
        return ""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    package = Path(torch.origin).parent
    directories = [package / "lib", package.parent / "nvidia/nccl/lib"]
    directories += [
        Path(directory) for directory in variables.get("LD_LIBRARY_PATH", "").split(":") if directory
    ]
    files = [
        python,
        torch.origin,
        "/etc/ld.so.cache",
        *variables.get("LD_PRELOAD", "").replace(":", " ").split(),
    ]
    # Installing or removing any package touches its site directory.
    files += [
        str(package.parent),
        *sorted(str(path) for directory in directories for path in directory.glob("libnccl*")),
    ]
    return digest([__version__, variables, [(file, _stamp(file)) for file in files]])


def recall(kind: type[T], fingerprint: str) -> T | None:
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        path = _directory() / fingerprint
        if 0 <= time.time() - path.stat().st_mtime < _LIFETIME:
            return records.decode(kind, json.loads(path.read_bytes()))
    return None


def remember(fingerprint: str, result: Pass | LastRepair) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        directory = _directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = directory / f"{fingerprint}.{os.getpid()}"
        draft.write_text(json.dumps(records.encode(result)))
        draft.replace(directory / fingerprint)
        for entry in directory.iterdir():
            if time.time() - entry.stat().st_mtime > _LIFETIME:
                entry.unlink()


def is_empty() -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        return not os.listdir(_directory())
    return True


def _directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankup", "preflight")


def _identity(python: str) -> tuple[str, str]:
    return os.path.realpath(os.path.dirname(python)), os.path.realpath(python)


def _stamp(file: str) -> tuple[int, ...]:
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns
