"""`explain`: `rankup.ingest` reads what a job left behind, and `rankup.diagnose` finds the root cause.

Both are imported on first use, because `run` imports this module and a healthy job never needs them.
"""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rankup.errors import UsageError
from rankup.progress import OnProgress
from rankup.report import Report

if TYPE_CHECKING:
    from rankup.ingest.sources import Input, Inputs

_MOST_SKIPPED = 5


def explain(*sources: Input, progress: OnProgress | None = None) -> Report:
    """Find the root cause in a job's logs.

    Each source is a file, a directory, an archive or a binary stream. `progress` is called now and then with
    the bytes read, their total if it is known, and the current file. Raises `UsageError` if a source is
    missing or unreadable, or if none holds any text.
    """
    from rankup.diagnose import attached
    from rankup.diagnose.dumps import diagnose_dumps
    from rankup.diagnose.logs.report import diagnose_log
    from rankup.diagnose.merge import merge
    from rankup.ingest.files import EMPTY, read_files
    from rankup.ingest.sources import Inputs

    inputs = Inputs(sources, progress)
    files = read_files(inputs)
    reports = attached.merge(list(files.reports.values()))
    if files.log:
        reports.append(diagnose_log(files.log))
    if files.dumps:
        reports.append(diagnose_dumps(files.dumps.state(), files.dumps.sources))
    if not reports:
        raise UsageError(_why_nothing(inputs))
    report = merge(reports)
    if unread := {name: reason for name, reason in inputs.skipped.items() if reason != EMPTY}:
        report = dataclasses.replace(report, facts={**report.facts, "not read": _listing(unread)})
    return report


def explain_text(logs: Mapping[str, str], *, under_rankup: bool = False) -> Report:
    """Like `explain`, for logs in memory, by name. Where they hold no text, the evidence is insufficient.

    A job that ran `under_rankup` is not advised to.
    """
    from rankup.diagnose.logs.report import diagnose_log
    from rankup.ingest.log import JobLog
    from rankup.ingest.sources import Source

    log = JobLog()
    for name, text in logs.items():
        log.read(Source(name, io.BytesIO(text.encode(errors="replace")).read))
    return diagnose_log(log, under_rankup=under_rankup)


def _listing(skipped: dict[str, str]) -> str:
    shown = [f"{name}: {reason}" for name, reason in list(skipped.items())[:_MOST_SKIPPED]]
    if len(skipped) > _MOST_SKIPPED:
        shown.append(f"and {len(skipped) - _MOST_SKIPPED} more")
    return "; ".join(shown)


def _why_nothing(inputs: Inputs) -> str:
    if inputs.skipped:
        return f"there is no log to read ({_listing(inputs.skipped)})"
    return f"there is no log in {', '.join(inputs.names)}" if inputs.names else "no log was given"
