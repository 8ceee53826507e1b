"""The root cause as Kubernetes' termination message, which `kubectl describe pod` shows."""

from __future__ import annotations

import contextlib
import os

from rankup.phrases import inert_lines
from rankup.report import Report

PATH = "/dev/termination-log"
# Of a longer message the kubelet keeps the end.
LIMIT = 4096


def message(report: Report) -> bytes:
    finding = report.findings[0]
    advice = [f"{each.kind.capitalize()}: {each.summary}" for each in finding.remedies if not each.applied]
    text = "\n".join((f"rankup: {finding.cause} ({finding.confidence})", finding.summary, *advice))
    whole = "\n".join(inert_lines(text)).encode()
    return whole[: LIMIT - 1].decode(errors="ignore").encode() + b"\n"


def write(report: Report) -> None:
    """The kubelet mounts the file in each container. It is never created, so elsewhere nothing happens."""
    if report.status == "failed" and report.findings:
        with contextlib.suppress(OSError), open(os.open(PATH, os.O_WRONLY | os.O_TRUNC), "wb") as file:
            file.write(message(report))
