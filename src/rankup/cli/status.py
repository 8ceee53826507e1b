"""`rankup status`: how a job that runs under rankup is doing."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import time
from collections.abc import Iterator

from rankup import records
from rankup.live import client
from rankup.live.status import JobStatus
from rankup.phrases import print_note
from rankup.render.sheet import terminal_width, wants_colour, write
from rankup.render.status import format_status

_REFRESH = 1.0


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup status",
        description="Shows your job that runs under rankup on this host, with all its nodes: its state, "
        "where each rank is, and who waits for whom. No rank is disturbed.",
    )
    parser.add_argument(
        "run",
        nargs="?",
        metavar="RUN",
        help="the run's id or directory, or its rankup's process id (default: your only job on this host)",
    )
    parser.add_argument("--watch", action="store_true", help="keep it up to date until the job ends")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line a second")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    address = client.choose(args.run)
    if not args.watch:
        _print(client.ask(address), args.json, indent=2)
        return 0
    try:
        if args.json or terminal_width(sys.stdout) is None:
            for status in _follow(address):
                _print(status, args.json)
                write("" if args.json else "\n", sys.stdout)
        else:
            _show_live(_follow(address))
    except client.JobEnded as end:
        print_note(str(end))
    return 0


def _print(status: JobStatus, as_json: bool, indent: int | None = None) -> None:
    if as_json:
        write(json.dumps(records.encode(status), indent=indent) + "\n", sys.stdout)
    else:
        write(
            format_status(status, width=terminal_width(sys.stdout), colour=wants_colour(sys.stdout)),
            sys.stdout,
        )


def _follow(address: str) -> Iterator[JobStatus]:
    """It ends with a `UsageError`."""
    while True:
        yield client.ask(address)
        time.sleep(_REFRESH)


def _show_live(statuses: Iterator[JobStatus]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as live:
        for status in statuses:
            width, height = shutil.get_terminal_size()
            screen = format_status(status, width=width, height=height, colour=wants_colour(sys.stdout))
            live.update(Text.from_ansi(screen.rstrip(), no_wrap=True, overflow="ellipsis"), refresh=True)
