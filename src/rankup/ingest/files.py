"""Sorts what the user gave into logs, Flight Recorder dumps and saved reports, and reads each."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field

from rankup.errors import UsageError
from rankup.ingest.blocks import is_text
from rankup.ingest.dumps import JobDumps, is_dump, load
from rankup.ingest.log import JobLog
from rankup.ingest.sources import Inputs, LimitError, Source
from rankup.job.failures import EXITS_LOG
from rankup.report import Report

MAX_DOCUMENT = 256 << 20
EMPTY = "empty"
_BINARY = "binary data, not a text log"
_EVENTS = b'{"rankup":'


@dataclass
class JobFiles:
    """`log` and `dumps` are None where no file was of that kind. `reports` are by directory."""

    log: JobLog | None = None
    dumps: JobDumps | None = None
    reports: dict[str, Report] = field(default_factory=dict)


def read_files(inputs: Inputs) -> JobFiles:
    """What cannot be read is noted in `inputs.skipped`."""
    files, log = JobFiles(), JobLog()
    for source in inputs:
        directory, name = os.path.split(source.name)
        if directory in files.reports and _is_of_a_run(name):
            continue  # the run read these itself, and knew more
        run, attempt = os.path.split(directory)
        if (run in files.reports and attempt.startswith("attempt-")) or source.head.startswith(_EVENTS):
            continue  # the run's own report sums these up
        if report := _saved_report(source):
            files.reports[directory if directory not in files.reports else source.name] = report
        elif is_dump(source.head):
            data = _whole(source)
            try:
                dump = load(data)
            except UsageError as error:
                inputs.skipped[source.name] = str(error)
            else:
                files.dumps = files.dumps or JobDumps()
                files.dumps.add(source.name, dump)
        elif not is_text(source.head):
            inputs.skipped[source.name] = _BINARY
        elif log.read(source):
            files.log = log
        else:
            inputs.skipped[source.name] = _BINARY if b"\0" in source.head else EMPTY
    return files


def _is_of_a_run(name: str) -> bool:
    return name.endswith(".log") and name.startswith(("command.", "rank-", "nccl.", f"{EXITS_LOG}."))


def _saved_report(source: Source) -> Report | None:
    if not (source.head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and b'"schema"' in source.head):
        return None
    if b'"findings"' not in source.head:
        return None
    data = _whole(source)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        source.put_back(data)
        return None
    try:
        return Report.from_dict(document)
    except UsageError as error:
        raise UsageError(f"{source.name}: {error}") from None


def _whole(source: Source) -> bytes:
    data = bytearray()
    while more := source.read():
        data += more
        if len(data) > MAX_DOCUMENT:
            raise LimitError(f"{source.name} is a report or dump of over {MAX_DOCUMENT >> 20} MiB")
    return bytes(data)
