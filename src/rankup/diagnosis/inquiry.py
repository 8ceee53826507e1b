"""Reads everything that the user gave, each by its kind, and brings the results together."""

from __future__ import annotations

import dataclasses
import json
import os

from rankup.diagnosis import job, reporting
from rankup.diagnosis.quotes import Quoter
from rankup.diagnosis.recordings import Recordings
from rankup.diagnosis.sightings import Spotter, wanted
from rankup.errors import UsageError
from rankup.ingest import dumps
from rankup.ingest.blocks import is_text
from rankup.ingest.reader import Reader
from rankup.ingest.sources import Inputs, LimitError, Source
from rankup.report import Report

MAX_DOCUMENT = 256 << 20
_NO_ANSWER = ("peer-exited", "insufficient-evidence", "collective-timeout", "healthy")


class Inquiry:
    """What has been learnt from the logs of one job."""

    def __init__(self) -> None:
        self._quoter = Quoter()
        self._job = job.Job(self._quoter)
        self._spotter = Spotter(self._quoter)
        self._reader = Reader(wanted(job.ROLL, job.DETAILS))

    def read_log(self, source: Source) -> bool:
        """Whether it held any text."""
        line = None
        for line in self._reader.read(source):
            self._quoter.advance(line)
            ordinary = self._spotter.observe(line)
            if milestone := self._job.observe(line, ordinary):
                self._spotter.reach(milestone, line)
        return line is not None

    def report(self) -> Report:
        """The verdict on all that was read."""
        self._job.start_up_partial |= not self._reader.dropped.isdisjoint(job.START_UP_PHRASES)
        self._job.partial |= not self._reader.dropped.isdisjoint(job.TIMEOUT_PHRASES)
        return reporting.build(self._job, self._spotter.sightings())


def inquire(inputs: Inputs) -> Report:
    """The report on logs, dumps and saved reports together."""
    inquiry = Inquiry()
    saved: dict[str, Report] = {}  # by folder
    recordings: Recordings | None = None
    logs = 0
    for source in inputs:
        folder, name = os.path.split(source.name)
        if folder in saved and _is_of_a_run(name):
            continue  # the run read these itself, and knew more
        if report := _saved_report(source):
            saved[folder if folder not in saved else source.name] = report
        elif dumps.is_dump(source.head):
            data = _whole(source)
            try:
                dump = dumps.load(data)
            except UsageError as error:
                inputs.skipped[source.name] = str(error)
            else:
                recordings = recordings or Recordings()
                recordings.add(source.name, dump)
        elif not is_text(source.head):
            inputs.skipped[source.name] = "binary data, not a text log"
        elif inquiry.read_log(source):
            logs += 1
        else:
            inputs.skipped[source.name] = "binary data, not a text log" if b"\0" in source.head else "empty"
    reports = [*saved.values(), *([inquiry.report()] if logs else [])]
    reports += [recordings.report()] if recordings else []
    if not reports:
        raise UsageError(_why_nothing(inputs))
    return _with_skipped(_combined(reports), inputs.skipped)


def _is_of_a_run(name: str) -> bool:
    return name.endswith(".log") and name.startswith(("command.", "rank-", "nccl."))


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


def _combined(reports: list[Report]) -> Report:
    """The report that says most, with what the others add."""
    best, *others = sorted(
        reports, key=lambda each: _NO_ANSWER.index(each.cause) + 1 if each.cause in _NO_ANSWER else 0
    )
    passed = next((each for each in reports if each.command != "explain" and each.status != "failed"), None)
    if passed and best.command == "explain" and best.cause == "insufficient-evidence":
        return passed
    findings = list(best.findings)
    for finding in (finding for report in others for finding in report.findings):
        if finding.cause not in (
            *_NO_ANSWER,
            "rank-stalled",
            "rank-missing",
            *(each.cause for each in findings),
        ):
            findings.append(finding)
    failed = any(each.status == "failed" for each in reports)
    return dataclasses.replace(
        best,
        status="failed" if failed else best.status,
        findings=tuple(findings),
        facts={name: value for each in (*others, best) for name, value in each.facts.items()},
        hosts=next((each.hosts for each in (best, *others) if each.hosts), ()),
        links=next((each.links for each in (best, *others) if each.links), ()),
    )


def _listing(skipped: dict[str, str]) -> str:
    shown = [f"{name}: {reason}" for name, reason in list(skipped.items())[:5]]
    return "; ".join(shown) + (f"; and {len(skipped) - 5} more" if len(skipped) > 5 else "")


def _why_nothing(inputs: Inputs) -> str:
    if inputs.skipped:
        return f"there is no log to read ({_listing(inputs.skipped)})"
    return f"there is no log in {', '.join(inputs.names)}" if inputs.names else "no log was given"


def _with_skipped(report: Report, skipped: dict[str, str]) -> Report:
    notable = {name: reason for name, reason in skipped.items() if reason != "empty"}
    if not notable:
        return report
    return dataclasses.replace(report, facts={**report.facts, "not read": _listing(notable)})
