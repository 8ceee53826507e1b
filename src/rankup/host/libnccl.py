"""Which libnccl a job loads, and what that library does with a communicator of one rank."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rankup import records
from rankup.host import child

_BANNER = re.compile(rb"NCCL version (\d+\.\d+\.\d+)\+cuda(\d+\.\d+)")
# The banner lies among the strings, ahead of hundreds of megabytes of kernels.
_BANNER_WITHIN = 32 << 20
_INIT_TIMEOUT = 60.0
_LOG_LINES = 40


@dataclass(frozen=True)
class Library:
    """`cuda` is the toolkit that it was built with, such as 12.4. `path` is empty if linked statically."""

    path: str = ""
    version: str = ""
    cuda: str = ""

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(number) for number in re.findall(r"\d{1,4}", self.version))


@dataclass(frozen=True)
class SoloInit:
    """`library` is None if none loads. `error` is empty if the communicator came up."""

    library: Library | None = None
    error: str = ""
    log: tuple[str, ...] = ()


def identify(path: str) -> Library:
    """Read a libnccl's own banner, without loading it."""
    with (
        contextlib.suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        if banner := _BANNER.search(data, 0, _BANNER_WITHIN):
            return Library(path, banner[1].decode(), banner[2].decode())
    return Library(path)


def preferring(path: str, environment: Mapping[str, str]) -> dict[str, str | None]:
    """The changes to `environment` with which the dynamic linker takes the libnccl at `path`."""
    search = [os.path.dirname(path), environment.get("LD_LIBRARY_PATH", "")]
    changes: dict[str, str | None] = {"LD_LIBRARY_PATH": ":".join(filter(None, search))}
    preloaded = environment.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [each for each in preloaded if not os.path.basename(each).startswith("libnccl.so")]
    if others != preloaded:
        changes["LD_PRELOAD"] = ":".join(others) or None
    return changes


def init_alone(timeout: float = _INIT_TIMEOUT) -> SoloInit:
    """For a job without torch: load the libnccl that the dynamic linker finds, and start one rank on it."""
    reply = child.ask(__name__, timeout=timeout)
    result = records.decode(SoloInit, reply.answer or {})
    log = tuple(reply.output.splitlines()[-_LOG_LINES:])
    return replace(result, error=f"the child {reply.problem}" if reply.problem else result.error, log=log)


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * 128),)


def _init_in_this_process() -> SoloInit:
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE="/dev/stdout")
    # With this set, NCCL would wait at the job's root instead of opening its own.
    os.environ.pop("NCCL_COMM_ID", None)
    try:
        nccl = ctypes.CDLL("libnccl.so.2")
    except OSError as error:
        return SoloInit(error=str(error))
    mapped = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    library = identify(mapped[0]) if mapped else Library()
    child.answer(records.encode(SoloInit(library)))
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    root, communicator = _UniqueId(), ctypes.c_void_p()
    code = nccl.ncclGetUniqueId(ctypes.byref(root))
    code = code or nccl.ncclCommInitRank(ctypes.byref(communicator), 1, root, 0)
    ctypes.CDLL(None).fflush(None)
    return SoloInit(library, nccl.ncclGetErrorString(code).decode() if code else "")


if __name__ == "__main__":
    child.answer(records.encode(_init_in_this_process()))
    os._exit(0)  # NCCL's threads are still running, and need no orderly end
