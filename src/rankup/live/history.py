"""Past runs, and the hosts that were blamed in them, from a directory of runs that hosts may share."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from rankup import causes
from rankup.cause_id import CauseId
from rankup.errors import UsageError
from rankup.report import HEALTHY, Attempt, Finding, Report

RUN_ID = "run id"

_NAME = re.compile(r"(\d{8}-\d{6})-(.+)-\w{8}")
_REPORT = "report.json"
_LARGEST_REPORT = 256 << 20
# Release 0.1.0 gave a run no id. Its nodes wait for each other this long by default.
_SAME_RUN_WITHIN = timedelta(seconds=900)


@dataclass(frozen=True)
class Blame:
    cause: str
    hosts: tuple[str, ...]


@dataclass(frozen=True)
class PastRun:
    """`started` is by the clock of its host. A run that is `unfinished` was killed before it could report."""

    started: datetime
    status: Literal["ok", "repaired", "failed", "running", "unfinished"]
    hosts: tuple[str, ...]
    directories: tuple[str, ...]
    cause: str = ""
    summary: str = ""
    seconds: float | None = None
    attempts: int = 1
    # One for each failure, whether or not the job got over it, and each slow rank's warning.
    blames: tuple[Blame, ...] = ()


@dataclass(frozen=True)
class HostRecord:
    """How often a host was at fault, beside how many `runs` it took part in."""

    host: str
    failures: int
    runs: int
    causes: dict[str, int]
    last: datetime


@dataclass(frozen=True)
class History:
    """Runs have the newest first, and hosts the most blamed. `skipped` says why, by directory."""

    runs: tuple[PastRun, ...]
    hosts: tuple[HostRecord, ...]
    skipped: dict[str, str]


def read_history(parent: Path) -> History:
    try:
        directories = sorted(
            each for each in parent.iterdir() if _NAME.fullmatch(each.name) or os.path.exists(each / _REPORT)
        )
    except FileNotFoundError:
        directories = []
    except OSError as error:
        raise UsageError(f"cannot read {parent}: {error.strerror}") from None
    found, skipped = [], {}
    for directory in directories:
        try:
            found.append(_read_run(directory))
        except (OSError, ValueError, RecursionError) as error:
            skipped[str(directory)] = getattr(error, "strerror", None) or str(error)
    runs = tuple(sorted(_one_for_each_job(found), key=lambda run: run.started, reverse=True))
    return History(runs, _by_host(runs), skipped)


def _read_run(directory: Path) -> tuple[PastRun, object]:
    """The run, and what all its nodes' directories have in common."""
    path, host = directory / _REPORT, _writer(str(directory))
    if named := _NAME.fullmatch(directory.name):
        started = datetime.strptime(named[1], "%Y%m%d-%H%M%S")
    else:
        started = datetime.fromtimestamp(int(path.stat().st_mtime))
    run = PastRun(started, "unfinished", (host,), (str(directory),))
    if _is_running(directory):
        return replace(run, status="running"), None
    if not path.exists():
        return run, None
    if not path.is_file() or path.stat().st_size > _LARGEST_REPORT:
        raise ValueError("its report.json is no report")
    try:
        report = Report.from_dict(json.loads(path.read_bytes()))
    except json.JSONDecodeError:
        raise ValueError("its report.json is damaged or cut short") from None
    hosts = (
        *(each.name for each in report.hosts),
        *(each.host for each in report.ranks),
        *(name for each in report.attempts for name in each.nodes),
    )
    last = report.attempts[-1] if report.attempts else None
    run = replace(
        run,
        status=report.status,
        hosts=tuple(dict.fromkeys(_machine(name) for name in (*hosts, host) if name)),
        cause=report.cause,
        summary=report.findings[0].summary if report.findings else "",
        seconds=last.start + last.seconds if last else None,
        attempts=last.number if last else 1,
        blames=tuple(_blames(report)),
    )
    return run, report.facts.get(RUN_ID) or (frozenset(run.hosts), run.cause, run.summary)


def _writer(directory: str) -> str:
    """The host whose directory it is. Empty if it has been renamed."""
    named = _NAME.fullmatch(os.path.basename(directory))
    return named[2] if named else ""


def _is_running(directory: Path) -> bool:
    """Its agent holds a lock. Raises `OSError` if this is no run directory that can be read."""
    if ".running" not in os.listdir(directory) or not (directory / ".running").is_file():
        return False
    with (directory / ".running").open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _blames(report: Report) -> Iterator[Blame]:
    failures: list[Attempt | Finding] = [each for each in report.attempts if each.cause != HEALTHY]
    ended = {each.cause for each in failures}
    # A failure of the preflight belongs to no attempt, and neither does a node that it excluded.
    if report.status == "failed" and report.findings and report.cause not in ended:
        failures.append(report.findings[0])
        ended.add(report.cause)
    for each in report.warnings:
        if each.cause not in ended and (
            each.cause == CauseId.SLOW_RANK or causes.of(each.cause).cure is causes.Cure.NODE
        ):
            failures.append(each)
    for failure in failures:
        # Ctrl-C, scancel or a time limit is no fault of the host whose rankup got the signal.
        was_told_to_stop = failure.cause == CauseId.JOB_KILLED and not failure.ranks
        hosts = () if was_told_to_stop else failure.hosts
        yield Blame(failure.cause, tuple(dict.fromkeys(map(_machine, hosts))))


def _machine(name: str) -> str:
    """Nodes that share a host are named as in "host (node 1)"."""
    return re.sub(r" \(node \d+\)$", "", name)


def _one_for_each_job(found: Iterable[tuple[PastRun, object]]) -> list[PastRun]:
    """Each node has a directory of its own, and a failure must count once."""
    jobs: list[PastRun] = []
    latest: dict[object, tuple[int, set[str]]] = {}
    for run, key in found:
        writer = _writer(run.directories[0])
        index, writers = latest.get(key, (-1, set()))
        has_id = isinstance(key, str)
        if writers and (
            has_id or (writer not in writers and run.started - jobs[index].started <= _SAME_RUN_WITHIN)
        ):
            first = jobs[index]
            fullest = max(first, run, key=lambda each: (each.attempts, len(each.blames)))
            jobs[index] = replace(
                fullest,
                started=first.started,
                hosts=tuple(dict.fromkeys(first.hosts + run.hosts)),
                directories=first.directories + run.directories,
            )
            writers.add(writer)
        else:
            if key is not None:
                latest[key] = len(jobs), {writer}
            jobs.append(run)
    return jobs


def _by_host(runs: tuple[PastRun, ...]) -> tuple[HostRecord, ...]:
    took_part = Counter(host for run in runs for host in run.hosts)
    blamed: defaultdict[str, Counter[str]] = defaultdict(Counter)
    last: dict[str, datetime] = {}
    for run in runs:
        for blame in run.blames:
            for host in blame.hosts:
                blamed[host][blame.cause] += 1
                last.setdefault(host, run.started)
    records = (
        HostRecord(host, times.total(), took_part[host], dict(times.most_common()), last[host])
        for host, times in blamed.items()
    )
    return tuple(sorted(records, key=lambda each: (-each.failures, each.host)))
