"""From logs to findings.

One pass over the lines feeds two observers. `sightings` notes which of the catalogue's rules each line meets,
and `job` rebuilds the job: its hosts, ranks, links and how far each got. Then `verdict` separates the first
failure from its echoes, `comparisons` and `hangs` add what no single line shows, and `reporting` writes the
report. `watchdog` and `recordings` turn timeouts and Flight Recorder dumps into a job for `rankup.diagnose`.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rankup.progress import OnProgress

if TYPE_CHECKING:
    from rankup.ingest.sources import Input
    from rankup.report import Report

__all__ = ["explain", "explain_text"]


def explain(*sources: Input, progress: OnProgress | None = None) -> Report:
    """Find the root cause in a job's logs.

    Each source is a file, a folder, an archive or a binary stream. `progress` is called now and then with the
    bytes read, their total if it is known, and the current file. Raises `UsageError` if a source is missing
    or unreadable, or if none holds any text.
    """
    # Imported here because `run` imports this package, and a healthy job never needs the rest of it.
    from rankup.diagnosis.inquiry import inquire
    from rankup.ingest.sources import Inputs

    return inquire(Inputs(sources, progress))


def explain_text(logs: Mapping[str, str]) -> Report:
    """Like `explain`, for logs in memory, by name. Where they hold no text, the evidence is insufficient."""
    from rankup.diagnosis.inquiry import Inquiry
    from rankup.ingest.sources import Source

    inquiry = Inquiry()
    for name, text in logs.items():
        inquiry.read_log(Source(name, io.BytesIO(text.encode(errors="replace")).read))
    return inquiry.report()
