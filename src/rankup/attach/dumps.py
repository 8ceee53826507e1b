"""Flight Recorder dumps that the ranks have written, on a timeout or on request. None is asked for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import psutil

from rankup.attach.jobs import LocalJob, RankProcess
from rankup.errors import UsageError
from rankup.ingest import dumps
from rankup.ingest.flight import Record, read_record
from rankup.job.state import RankSnapshot

# An older dump may be of an earlier stall.
_OLDEST = 900.0
_LARGEST = 256 << 20


def add_records(snapshots: Mapping[int, RankSnapshot], job: LocalJob) -> dict[int, RankSnapshot]:
    """The snapshots with their dumps. Empty unless every rank has one that fits where it stands now."""
    added = dict(snapshots)
    for rank in job.ranks:
        snapshot, record = snapshots[rank.rank], _read(rank)
        if record is None:
            return {}
        snapshot = replace(
            snapshot, collectives=record.collectives, groups=record.groups, unrecorded=record.unrecorded
        )
        # Else it has moved since it wrote the dump, into a wait or out of one.
        if bool(snapshot.waited) != bool(snapshot.pending):
            return {}
        added[rank.rank] = snapshot
    return added


def _read(rank: RankProcess) -> Record | None:
    for prefix in _prefixes(rank.env):
        place = "root" if prefix.startswith("/") else "cwd"
        path = Path(f"/proc/{rank.process.pid}/{place}/{prefix}{rank.rank}")
        with contextlib.suppress(OSError, UsageError, psutil.Error, LookupError, TypeError, ValueError):
            stat, started = path.stat(), rank.process.create_time()
            if not path.is_file() or stat.st_size > _LARGEST or stat.st_uid != rank.process.uids().real:
                continue
            dump = dumps.load(path.read_bytes())
            # Every job of a user writes to the same default name.
            is_ours = int(dump["entries"][0]["time_created_ns"]) / 1e9 >= started
            if is_ours and stat.st_mtime >= time.time() - _OLDEST:
                return read_record([dump])
    return None


def _prefixes(env: Mapping[str, str]) -> list[str]:
    if chosen := env.get("TORCH_FR_DUMP_TEMP_FILE") or env.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"):
        return [chosen]
    cache = env.get("XDG_CACHE_HOME") or f"{env.get('HOME', '')}/.cache"
    return [f"{cache}/torch/comm_lib_trace_rank_", f"{cache}/torch/nccl_trace_rank_", "/tmp/nccl_trace_rank_"]
