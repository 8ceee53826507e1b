"""`rankup attach`: a report on a job that was started without rankup."""

from __future__ import annotations

import argparse

from rankup.attach import jobs
from rankup.attach.examine import examine
from rankup.cli.reporting import add_report_options, deliver
from rankup.errors import UsageError

_LONGEST_WATCH = 600
_EXAMPLES = """\
examples:
  rankup attach
  rankup attach 41712 --report $(hostname).json    # on each host, and then:
  rankup explain node*.json

exit status: 0 if the job makes progress, 1 if it stands still, 2 if it cannot be found or read"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup attach",
        description="Says whether a running job makes progress, or which rank holds it up and where. "
        "The job is only read: nothing is injected, paused or signalled.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="its launcher or any rank (default: your job on this host)",
    )
    parser.add_argument(
        "--seconds", type=int, default=2, metavar="S", help="how long to watch for progress (default: 2)"
    )
    add_report_options(parser)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    if not 1 <= args.seconds <= _LONGEST_WATCH:
        raise UsageError(f"--seconds must be from 1 to {_LONGEST_WATCH}, not {args.seconds}")
    return deliver(examine(jobs.choose(args.pid), args.seconds), args)
