"""`rankup demo`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from rankup.cli import run
from rankup.cli.reporting import add_report_options

_FAULTS = {
    "hang": ["--stall-after", "3", "--kill-after", "6"],
    "crash": [],
    "mismatch": ["--stall-after", "3"],
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup demo",
        description="Train a small model with DDP on two CPU ranks. It needs no GPU and no download.",
        epilog="examples:\n  rankup demo\n  rankup demo --fault hang --report report.html",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--fault", choices=_FAULTS, help="make rank 1 go wrong halfway")
    parser.add_argument("--backend", metavar="NAME", help="train on this backend instead of Gloo")
    add_report_options(parser, json=False)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    options = [*_FAULTS.get(args.fault, []), *(f"--report={path}" for path in args.report)]
    if args.redact:
        options.append("--redact")
    if args.backend:
        options.append(f"--backend={args.backend}")
    # torchrun would do the same, under a five-line banner.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    script = Path(run.__file__).parent.parent / "demo" / "train.py"
    return run.main([*options, "--standalone", "--nproc-per-node=2", str(script), args.fault or "none"])
