"""`rankup history`: past runs, and the hosts that keep being blamed."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from rankup import records
from rankup.errors import UsageError
from rankup.live.history import read_history
from rankup.live.places import default_run_dir
from rankup.phrases import print_note
from rankup.render.history import format_history
from rankup.render.sheet import wants_colour, write


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup history",
        description="Lists past runs, and how often each host was at fault. "
        "Hosts that share the directory of runs are all counted.",
    )
    parser.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="as given to run (default: $XDG_STATE_HOME/rankup/runs)"
    )
    parser.add_argument("--json", action="store_true", help="print every run and host as JSON")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    if args.run_dir and not args.run_dir.exists():
        raise UsageError(f"there is no directory {args.run_dir}")
    parent = args.run_dir or default_run_dir()
    history = read_history(parent)
    for directory, reason in history.skipped.items():
        print_note(f"skipped {directory}: {reason}")
    if args.json:
        write(json.dumps(records.encode(history), indent=2) + "\n", sys.stdout)
    else:
        write(format_history(history, parent, colour=wants_colour(sys.stdout)), sys.stdout)
    return 0
