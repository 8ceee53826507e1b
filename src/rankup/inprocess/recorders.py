"""Finds and reads the Flight Recorders of this process. Each backend has one of its own."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from . import protocol
from .threads import current_frames

# ProcessGroupNCCL's name. torch's newer NCCL backend is "nccl2", whatever the script calls it.
LEGACY_NCCL = "nccl"
_OURS = "rankup"
_CREATING_A_GROUP = (
    "_new_process_group_helper",
    "split_group",
    "shrink_group",
    "_maybe_attach_flight_recorder",
)
_CAPTURE_MODE_THREAD_LOCAL = 1
# Set by a patch of torch.
around_dumps: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
# All that torch has added to its timeouts, in seconds. No entry shows that, or when it has lapsed.
added_to_timeouts = 0.0


def c10d() -> Any:
    """None until its import is over: before that, the recorders are not safe to call."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "new_group") else None


def sequence_numbers() -> dict[str, dict[str, int]]:
    """How many operations each backend has begun on each group; -1 where it does not count them."""
    numbers: dict[str, dict[str, int]] = {}
    for group, name in dict(getattr(getattr(c10d(), "_world", None), "pg_names", {})).items():
        for backend in _backends(group):
            try:
                number = backend._get_sequence_number_for_group()
            except (AttributeError, RuntimeError):
                number = -1
            numbers.setdefault(backend.name(), {})[name] = number
    return {backend: groups for backend, groups in numbers.items() if backend not in (_OURS, "fake")}


def counters(numbers: dict[str, dict[str, int]]) -> dict[tuple[str, str], int]:
    """`numbers` by backend and group, with those of rankup's own backend."""
    found = {(backend, name): n for backend, groups in numbers.items() for name, n in groups.items()}
    if dump := _our_dump():
        for name, status in dump(False)["pg_status"].items():
            found[_OURS, name] = status["last_enqueued_collective"]
    return found


def groups() -> dict[str, protocol.Group]:
    """Those that this rank is in, by name."""
    world = getattr(c10d(), "_world", None)
    if not world:
        return {}
    ranks = dict(world.pg_group_ranks)
    return {
        name: protocol.Group(ranks=list(ranks[group]), description=getattr(group, "group_desc", ""))
        for group, name in dict(world.pg_names).items()
        if group in ranks
    }


def group_timeout(name: str) -> float:
    """In seconds, of the ProcessGroupNCCL of that name. 0 if that is not known."""
    with contextlib.suppress(Exception):
        (group,) = (group for group, each in dict(c10d()._world.pg_names).items() if each == name)
        (backend,) = (each for each in _backends(group) if each.name() == LEGACY_NCCL)
        return float(backend.options._timeout.total_seconds()) + added_to_timeouts
    return 0.0


def timeout_ms(entry: dict[str, Any]) -> int:
    """The longest that torch may let this operation take, or 0 if that is not known."""
    allowed = entry.get("timeout_ms") or 0
    return int(allowed + 1000 * added_to_timeouts) if allowed > 0 else 0


def gpu() -> str:
    """The UUID of the GPU that this process uses, if it has begun to use one."""
    index = _gpu_index() if c10d() and sys.modules["torch"].cuda.is_initialized() else None
    return "" if index is None else str(sys.modules["torch"].cuda.get_device_properties(index).uuid)


def _gpu_index() -> int | None:
    native = sys.modules["torch"]._C
    used = [index for index in range(native._cuda_getDeviceCount()) if native._cuda_hasPrimaryContext(index)]
    # A stray context is most often on GPU 0.
    return used[-1] if used else None


def _our_dump() -> Any:
    return getattr(sys.modules.get("rankup.backend.recorder"), "dump", None)


def _backends(group: Any) -> Iterator[Any]:
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):
            yield group._get_backend(device)


def being_changed() -> bool:
    """A new group adds itself to maps that a dump reads without a lock."""
    for frame in current_frames().values():
        name = frame.f_code.co_name
        if name in _CREATING_A_GROUP or (name.startswith("_create_") and name.endswith("_process_group")):
            return True
    return False


def read(
    numbers: dict[str, dict[str, int]], with_entries: bool, with_frames: bool = True
) -> tuple[dict[str, Any], dict[str, str]]:
    """The dump of each backend that is in use, and for the others the reason why there is none."""
    dumps, unreadable = {}, {}
    for backend, groups in numbers.items():
        try:
            dumps[backend] = _dump(backend, with_entries, with_frames)
            if (
                backend != "gloo"
                and max(groups.values(), default=0) > 1
                and not dumps[backend].get("pg_status")
            ):
                raise LookupError("it records nothing")
        except Exception as error:
            dumps.pop(backend, None)
            if any(groups.values()):
                unreadable[backend] = str(error) if type(error) is LookupError else repr(error)[:200]
    if dump := _our_dump():
        dumps[_OURS] = dump(with_entries)
    return dumps, unreadable


def _dump(backend: str, with_entries: bool, with_frames: bool) -> Any:
    native = sys.modules["torch._C._distributed_c10d"]
    if _setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE") == "0":
        raise LookupError("its buffer size is set to 0")
    name, arguments = "_dump_fr_trace", {}
    if backend == LEGACY_NCCL:
        name = "_dump_nccl_trace"
    elif "backend:" in (getattr(native, name, None).__doc__ or ""):  # its signature, from torch 2.15
        arguments = {"backend": backend}
    elif backend != "gloo":
        name = f"_dump_{backend}_trace"
    if not hasattr(native, name):
        raise LookupError("this release of torch has none for that backend")
    if backend == LEGACY_NCCL:
        blocking = _setting("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT") == "1"
        if blocking and _setting("TORCH_NCCL_CUDA_EVENT_CACHE") == "0":
            # With no watchdog to retire them, the entries keep pointers to events that have been freed.
            raise LookupError("it is not safe with blocking waits and no event cache")
    if not with_entries:
        return json.loads(getattr(native, f"{name}_json")(False, **arguments))
    if backend == LEGACY_NCCL:
        _prepare_to_query_events()
    import pickle

    # Only this form has the calling line. The pickle is torch's own, made in this process.
    with around_dumps():
        return pickle.loads(getattr(native, name)(True, with_frames, **arguments))


def _setting(*names: str) -> str:
    value = next(filter(None, map(os.environ.get, names)), "").lower()
    return {"true": "1", "false": "0"}.get(value, value)


def _prepare_to_query_events() -> None:
    """As torch's watchdog does. Else a query makes a context on GPU 0, and spoils a graph's capture."""
    import ctypes

    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized() or _thread.get_ident() == _main_thread():
        return
    if (index := _gpu_index()) is not None:
        torch._C._cuda_setDevice(index)
    prefix = "hip" if torch.version.hip else "cuda"
    exchange = getattr(ctypes.CDLL(None), f"{prefix}ThreadExchangeStreamCaptureMode", None)
    exchange = exchange or getattr(ctypes.CDLL(torch._C.__file__), f"{prefix}ThreadExchangeStreamCaptureMode")
    exchange(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)))


def _main_thread() -> int | None:
    """It reads the recorders at its exit, and keeps the device that the job gave it."""
    ident: int | None = sys.modules["threading"].main_thread().ident
    return ident
