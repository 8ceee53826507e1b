"""The field's own words for a fault, which any program may use in an error that no rule has met."""

from __future__ import annotations

import re

from rankup.cause_id import CauseId

_DEVICE = r"\b(?:[gntx]pus?|cuda|hip|hbm|vram|devices?)\b|DEVMEM"
_LACKS = r"not enough|insufficient|out of|too small|no space|exceeds"

# A cause, what the error is about, and what it says of that. The first that fits counts.
_WORDS = (
    (CauseId.SHM_EXHAUSTED, r"/dev/shm\b", f"{_LACKS}|unlink.*No such file"),
    (CauseId.DISK_FULL, r"\bdisk\b|file ?system|Cannot write", r"is full|no space left|not enough space"),
    (
        CauseId.GPU_OOM,
        _DEVICE,
        r"(?:not enough|insufficient|out of) (?:\w+ ){0,2}(?:memory|vram)"
        r"|allocation failed|failed to allocate",
    ),
    (CauseId.GPU_FAULT, rf"{_DEVICE}|amdgpu|DEVICE_LOST", r"uncorrectable hardware|device.(?:is |was )?lost"),
    (
        CauseId.INVALID_DEVICE,
        _DEVICE,
        r"(?:[gntx]pus?|devices?)\W{0,2}(?:is |are )?(?:already )?(?:in use|used\b|busy|not found)"
        r"|could not select device|unresolvable CDI|MPS (?:client|server)"
        r"|\bno (?:\w+ )?GPUs? (?:available|found|detected)|not allocate any GPUs"
        r"|when none is available",
    ),
    (CauseId.INVALID_DEVICE, r"\bCUDA\b|\bGPU\b", r": (?:CUDA|GPU) (?:is )?not available|requires a GPU\W*$"),
    (
        CauseId.INVALID_DEVICE,
        r"cudaGetDeviceCount|runtime name: nvidia",
        r"Unexpected error|unknown or invalid",
    ),
    (CauseId.DUPLICATE_GPU, r"\bsame (?:CUDA )?(?:device|GPU)\b", r"\b(?:multiple|two) (?:\S+ ?){0,2}ranks"),
    (CauseId.DRIVER_MISMATCH, r"\bkernel\b", r"\bsm_?\d+.{0,20}(?:was built for|not met by) sm_?\d"),
    (
        CauseId.PORT_IN_USE,
        r"\bports?\b|\bbind\b",
        r"Errno 98|(?:is|already|still) in use|is used by|(?:already bound|bound already)",
    ),
    (CauseId.HOSTNAME_UNRESOLVED, r"\b(?:host|node)(?:name)?\b", r"(?:can't|cannot|unable to) find address"),
    (
        CauseId.LIBRARY_MISMATCH,
        r"\b(?:[hnr]ccl|nvshmem|mpi|ucx|cudnn|cublas)\b",
        r"versions? (?:\S+ ){0,2}(?:mismatch|(?:does not|doesn't|do not) match|is incompatible)"
        r"|invalid \w+ versions?\b",
    ),
    (CauseId.LIBRARY_MISMATCH, r"\b(?:ORTE|PMIX)", r"unpack would read past|pack data mismatch"),
    (
        CauseId.COLLECTIVE_MISMATCH,
        r"collective|all.?(?:reduce|gather)",
        r"inconsistent (?:between|across) ranks",
    ),
    (
        CauseId.MEMLOCK_LIMIT,
        r"\b(?:QP|CQ|MR)\b",
        r"Cannot allocate memory|cannot register|registration failed",
    ),
    (CauseId.NON_FINITE, r"\bnans?\b", r"\b(?:found|detected|encountered)\b"),
    (CauseId.NET_PLUGIN, r"libfabric|\bFI_[A-Z]+_|fi_getinfo|\bOFI\b", r"error|fatal|abort|fail"),
    (CauseId.PEER_UNREACHABLE, r"\bUCX\b", r"connect.*(?:refused|timed out|no route)"),
)


def cause_in(error: str) -> CauseId | None:
    """The cause that an error's words suggest. Ask only of one that is known to have ended the job."""
    fits = (cause for cause, *parts in _WORDS if all(re.search(each, error, re.IGNORECASE) for each in parts))
    return next(fits, None)
