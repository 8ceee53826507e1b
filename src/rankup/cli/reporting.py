"""The options and the ending that every reporting command shares."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rankup.errors import UsageError
from rankup.host.background import patiently
from rankup.phrases import inert
from rankup.render.files import check_target, format_json, write_report
from rankup.render.sheet import write
from rankup.render.terminal import print_report
from rankup.report import Report


def add_report_options(parser: argparse.ArgumentParser, *, json: bool = True) -> None:
    """Add --report and --redact, and --json unless standard output belongs to a job."""
    group = parser.add_argument_group("report")
    if json:
        group.add_argument("--json", action="store_true", help="print the report as JSON")
    group.add_argument(
        "--report",
        action="append",
        default=[],
        type=_target,
        metavar="FILE",
        help="write the report, whatever the outcome: .json, .md (a bug report) or .html; repeatable",
    )
    group.add_argument(
        "--redact", action="store_true", help="replace hosts, users, paths and addresses in the report"
    )


def _target(text: str) -> Path:
    try:
        # One that hangs now may be back by the end.
        with contextlib.suppress(TimeoutError):
            patiently(lambda: check_target(Path(text)))
    except UsageError as error:
        raise argparse.ArgumentTypeError(inert(str(error))) from None
    return Path(text)


def deliver(
    report: Report, args: argparse.Namespace, *, stream: TextIO | None = None, show: bool = True
) -> int:
    """Print the report, write each --report file, and return the exit status.

    That is 1 for a failure found, else 2 if a file could not be written, else 0. A job that trained has
    succeeded even if its report was lost, so `run` never gets the 2.
    """
    if args.redact:
        from rankup.render.redact import redact

        report = redact(report)
    try:
        if show and getattr(args, "json", False):
            write(format_json(report), stream or sys.stdout)
        elif show:
            print_report(report, stream or sys.stdout)
    finally:
        # The files are still wanted when the reader of the pipe has left.
        all_written = _write_files(report, args.report)
    if report.status == "failed":
        return 1
    return 0 if all_written or report.command == "run" else 2


def _write_files(report: Report, paths: Sequence[Path]) -> bool:
    problems = []
    for path in paths:
        try:
            write_report(report, path)
        except Exception as error:  # Even a fault in one format must not cost the other files.
            reason = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)
            problems.append(inert(f"rankup: could not write the report {path}: {reason}") + "\n")
    if problems:
        write("".join(problems), sys.stderr)
    return not problems
