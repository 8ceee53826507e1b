"""Reads how far this rank is, from the recorders of torch and of our backend."""

from __future__ import annotations

import _thread
import contextlib
import json
import linecache
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

_RECENT, _OLDEST_UNFINISHED, _MOST_FRAMES = 48, 16, 40
_KEPT = ("process_group", "collective_seq_id", "p2p_seq_id", "is_p2p", "profiling_name", "retired", "state")
_cache: tuple[str, bool, list[dict[str, Any]]] = ("", False, [])
_dumping: set[int] = set()  # threads


def counters() -> str:
    """Changes whenever a collective starts or ends. It takes some 50 microseconds."""
    readings: list[object] = [dump.get("pg_status") for dump in _dumps(with_entries=False)]
    # Gloo's recorder leaves out send and recv, and before torch 2.8 everything.
    for group in _groups():
        with contextlib.suppress(Exception):
            readings.append(group._get_sequence_number_for_group())
    return str(hash(repr(readings)))


def position(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return f"{id(frame.f_code)}/{frame.f_lasti}" if frame else ""


def snapshot(thread: int | None, since_ns: int) -> dict[str, Any]:
    """Entries from before `since_ns` are those of an earlier process group, which had the same name."""
    global _cache
    # A full dump holds the interpreter for up to 0.1 s, so a slow step must not pay for it again and again.
    # Two are taken, since torch counts a collective a moment before it records it.
    now, (before, taken_twice, entries) = f"{since_ns}/{counters()}", _cache
    if now != before or not taken_twice:
        entries = [entry for dump in _dumps(with_entries=True) for entry in _latest(dump, since_ns)]
        _cache = now, now == before, entries
    return {"frames": _stack(thread), "entries": entries, "groups": _subgroups(entries)}


def _dumps(with_entries: bool) -> Iterator[dict[str, Any]]:
    native = sys.modules.get("torch._C._distributed_c10d")
    # The recorders are not safe to call while torch is still being imported.
    for name in ("_dump_fr_trace", "_dump_nccl_trace") if _c10d() else ():
        with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
            if with_entries:
                # Only this form has the calling line. The pickle is torch's own, made in this process.
                yield pickle.loads(_without_lazy_imports(getattr(native, name)))
            else:
                yield json.loads(getattr(native, f"{name}_json")(False))
    if dump := getattr(sys.modules.get("rankup.backend.recorder"), "dump", None):
        yield dump(with_entries)


def _without_lazy_imports(dump: Callable[[], bytes]) -> bytes:
    """To name frames, torch asks for `torch._inductor`: 800 modules, imported behind the job's back."""
    names = vars(sys.modules["torch"])
    original = names.get("__getattr__")
    if original and original.__module__ != __name__:

        def unless_dumping(name: str) -> object:
            if _thread.get_ident() in _dumping:
                raise AttributeError(name)
            return original(name)

        names["__getattr__"] = unless_dumping
    _dumping.add(_thread.get_ident())
    try:
        return dump()
    finally:
        _dumping.discard(_thread.get_ident())


def _latest(dump: dict[str, Any], since_ns: int) -> list[dict[str, Any]]:
    entries = [each for each in dump.get("entries") or () if each["time_created_ns"] >= since_ns]
    unfinished = [
        i for i, each in enumerate(entries) if not each["retired"] and each.get("state") != "completed"
    ]
    last_of_group = {each["process_group"][0]: i for i, each in enumerate(entries) if not each.get("is_p2p")}
    # A GPU's queue can run far ahead, so what is recent is counted from the first unfinished entry.
    end = unfinished[0] if unfinished else len(entries)
    chosen = {*range(max(end - _RECENT, 0), end), *unfinished[:_OLDEST_UNFINISHED], *last_of_group.values()}
    return [_trim(entries[i]) for i in sorted(chosen)[-128:]]


def _trim(entry: dict[str, Any]) -> dict[str, Any]:
    trimmed = {key: entry[key] for key in _KEPT if key in entry}
    trimmed["input_dtypes"] = list(entry.get("input_dtypes") or ())[:1]
    trimmed["input_sizes"] = list(entry.get("input_sizes") or ())[:16]
    trimmed["frames"] = [each for each in entry.get("frames") or () if "/torch/" not in each["filename"]][:2]
    return trimmed


def _stack(thread: int | None) -> list[dict[str, Any]]:
    frame = sys._current_frames().get(thread) if thread else None
    frames: list[dict[str, Any]] = []
    while frame:
        code = frame.f_code
        frames.append({"file": code.co_filename, "line": frame.f_lineno or 0, "function": code.co_name})
        frame = frame.f_back
    if frames:
        frames[0]["source"] = linecache.getline(frames[0]["file"], frames[0]["line"]).strip()[:200]
    if len(frames) > 2 * _MOST_FRAMES:
        del frames[_MOST_FRAMES:-_MOST_FRAMES]
    return frames[::-1]


def _subgroups(entries: list[dict[str, Any]]) -> dict[str, list[int]]:
    wanted = {entry["process_group"][0] for entry in entries if not entry["retired"]} - {"0"}
    world = getattr(_c10d(), "_world", None)
    if not world:
        return {}
    names, members = dict(world.pg_names), dict(world.pg_group_ranks)
    return {
        name: list(members[group]) for group, name in names.items() if name in wanted and group in members
    }


def _groups() -> list[Any]:
    return list(getattr(getattr(_c10d(), "_world", None), "pg_map", ()))


def _c10d() -> Any:
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return module if hasattr(module, "new_group") else None
