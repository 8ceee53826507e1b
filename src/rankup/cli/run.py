"""`rankup run`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from rankup.cli.reporting import add_report_options, deliver
from rankup.errors import UsageError
from rankup.host.background import HANGS, patiently
from rankup.job.settings import STALL_AFTER
from rankup.job.spec import backend_name
from rankup.launchers import choose, flags, mpirun, restarts
from rankup.phrases import inert
from rankup.render.files import write_report
from rankup.report import Report

_EXAMPLES = """\
Every other flag of torchrun is passed on to it.

examples:
  rankup run --nproc-per-node 8 train.py --lr 3e-4
  rankup run --nnodes 2 --node-rank 1 --master-addr node0 --nproc-per-node 8 train.py
  rankup run --recover --nnodes 2 --spare --master-addr node0 --nproc-per-node 8 train.py
  rankup run --kill-after 600 --report report.html -- accelerate launch train.py
"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup run",
        usage="%(prog)s [OPTIONS] [torchrun's flags] SCRIPT [ARGS]\n       %(prog)s [OPTIONS] -- COMMAND...",
        description="Launch a job as torchrun does, repair what would stop it, and watch it.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--stall-after",
        type=restarts.seconds_or_never,
        default=STALL_AFTER,
        metavar="S",
        help="say who waits for whom after S seconds without progress, or never (30)",
    )
    add(
        "--kill-after",
        type=restarts.seconds_or_never,
        metavar="S",
        help="end a job stalled that long, or never (never; with --recover, the group's own timeout)",
    )
    add(
        "--recover",
        action="store_true",
        help="by a failure's cause, restart, replace a node or stop (--max-restarts 10)",
    )
    add(
        "--jit-checkpoint",
        action="store_true",
        help="--recover, and save at the fault: on the scheduler's signal, and from a rank that survives",
    )
    add("--spare", action="store_true", help="in place of --node-rank: wait, and take a lost node's place")
    add("--no-fix", action="store_true", help="report problems, but change nothing")
    add("--no-check", action="store_true", help="skip the preflight")
    add("--backend", type=backend_name, metavar="NAME", help="use this backend, whatever the script asks for")
    add("--min-busbw", type=flags.bandwidth, metavar="GB/S", help="refuse a repair that is slower than this")
    add("--run-dir", type=Path, metavar="DIR", help="where run directories go (~/.local/state/rankup/runs)")
    add("--on-event", metavar="COMMAND", help="on node 0, give each event to this shell command, as JSON")
    add("--metrics-file", type=_metrics_file, metavar="FILE", help="on node 0, keep a Prometheus text file")
    add_report_options(parser, json=False)
    flags.add_spec_options(parser)
    flags.add_passing_options(parser)
    add("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help=argparse.SUPPRESS)
    return parser


def main(argv: list[str]) -> int:
    _open_closed_streams()
    args, unknown_flags = build_parser().parse_known_args(argv)
    args.recover |= args.jit_checkpoint
    words = argv[len(argv) - len(args.words) :]
    if "--" in argv[: len(argv) - len(words) + 1]:
        words = argv[argv.index("--") + 1 :]
        if unknown_flags or not words:
            raise UsageError(f"unknown option {unknown_flags[0]}" if unknown_flags else "no command after --")
        if inside_out := mpirun.with_rankup_inside(words, argv[: argv.index("--")]):
            _become(inside_out)
        launcher = choose.for_command(args, words)
    else:
        if bare := [flag for flag in unknown_flags if "=" not in flag]:
            raise UsageError(
                f"unknown option {bare[0]}. For a flag of a newer torchrun, write {bare[0]}=VALUE."
            )
        if not words:
            raise UsageError("name a script, or a command after --")
        launcher = choose.for_script(args, unknown_flags, words)
    if sys.platform != "linux":
        raise UsageError("this command needs Linux")

    policy = restarts.settle(args, launcher)

    from rankup.agent import notes
    from rankup.agent.config import RunConfig
    from rankup.agent.main import run

    def publish(report: Report, directory: Path | None, show: bool) -> None:
        if directory:
            try:
                write_report(report, directory / "report.json")
            except OSError as error:
                notes.say(f"the report is not kept in {directory}: {error.strerror}")
        deliver(report, args, stream=sys.stderr, show=show and report.status != "ok")

    config = RunConfig(
        launcher,
        policy,
        fix=not args.no_fix,
        backend=args.backend,
        min_busbw=args.min_busbw,
        run_dir=args.run_dir,
        on_event=args.on_event,
        metrics_file=args.metrics_file,
    )
    return run(config, publish)


def _metrics_file(text: str) -> Path | None:
    from rankup.live.metrics import check_target

    try:
        return patiently(lambda: check_target(Path(text)))
    except TimeoutError:
        print(inert(f"rankup: no metrics are kept in {text}: {HANGS}"), file=sys.stderr)
        return None
    except UsageError as error:
        raise argparse.ArgumentTypeError(inert(str(error))) from None


def _open_closed_streams() -> None:
    """After `>&-`, the first file or socket that we open would become the job's standard output."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))


def _become(argv: list[str]) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        raise UsageError(f"cannot start {argv[0]}: {error.strerror}") from None
