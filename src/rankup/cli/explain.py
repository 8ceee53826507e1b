"""`rankup explain`: the root cause in a log."""

from __future__ import annotations

import argparse
import gc
import sys

from rankup.cli.reporting import add_report_options, deliver
from rankup.errors import UsageError
from rankup.postmortem import explain
from rankup.render.progress import progress

_EXAMPLES = """\
examples:
  rankup explain slurm-1234.out
  rankup explain logs/ node3.tar.gz --report failure.html
  kubectl logs trainer-0 | rankup explain -

exit status: 0 for a healthy log, 1 for a failure or too little evidence, 2 for unreadable input"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup explain",
        description="Finds why a job failed, quotes the lines that show it, and says what to do.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="one job's logs: files, directories, archives, Flight Recorder dumps or a saved report; "
        "- is standard input",
    )
    add_report_options(parser)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    if not args.paths and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("give a log file or directory, or - to paste one")
    paths = args.paths or ["-"]
    if "-" in paths and sys.stdin is None:
        raise UsageError("standard input is closed")
    if "-" in paths and sys.stdin.isatty():
        print("Paste the log, then press Ctrl-D.", file=sys.stderr)
    gc.disable()  # a large job leaves millions of objects, and no cycles
    try:
        with progress("Reading") as update:
            report = explain(*(sys.stdin.buffer if path == "-" else path for path in paths), progress=update)
        return deliver(report, args)
    finally:
        gc.enable()
