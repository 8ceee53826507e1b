"""Picks the command. Each lives in its own module, imported only when it is called."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from rankup.errors import UsageError
from rankup.phrases import inert_lines
from rankup.version import __version__

COMMANDS = {
    "run": "launch a job, repair what would stop it, and watch it",
    "status": "show how a job that runs under rankup is doing",
    "attach": "see why a job that was started without rankup hangs",
    "history": "list past runs, and the hosts that keep being blamed",
    "check": "test the machines, and prove a repair",
    "explain": "find the root cause in a log",
    "causes": "list the causes that rankup knows",
    "bench": "measure collectives on any backend",
    "demo": "train a small job on the CPU, with a fault if you like",
    "completion": "print a shell completion script",
}


def build_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="rankup",
        usage="rankup [--version] COMMAND ...",
        description="Gets a distributed training job running, or says exactly why it cannot.",
        epilog=f"commands:\n{listing}\n\nexamples:\n"
        "  rankup run --nproc-per-node 8 train.py\n"
        "  rankup explain slurm-1234.out\n\n"
        "'rankup COMMAND --help' describes each command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rankup {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments:
        build_parser().print_help(sys.stderr)
        return 2
    command = build_parser().parse_args(arguments[:1]).command
    try:
        status: int = importlib.import_module(f"rankup.cli.{command}").main(arguments[1:])
        sys.stdout.flush()
    except UsageError as error:
        message = "\n".join(inert_lines(str(error)))
        print(f"rankup {command}: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
