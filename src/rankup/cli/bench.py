"""`rankup bench`: nccl-tests for any backend, with no compiler and no MPI."""

from __future__ import annotations

import argparse
import dataclasses
import re

from rankup.bench import Plan, bench
from rankup.bench.plan import COLLECTIVES, ELEMENT_BYTES, OPERATIONS
from rankup.cli.reporting import add_report_options, deliver
from rankup.errors import UsageError
from rankup.host import gpus
from rankup.launchers.flags import add_spec_options, seconds, setting
from rankup.launchers.spec import find_spec, speaks_for_all
from rankup.phrases import print_note
from rankup.render.progress import progress

_EXAMPLES = """examples:
  rankup bench all_reduce
  rankup bench all_reduce -b 8 -e 1G -f 2 --backend nccl --nproc-per-node 8
  rankup bench all_gather --backend gloo --backend rankup --json
  rankup bench alltoall --nnodes 2 --node-rank 0 --master-addr node0    (on each node, with its own rank)"""
_NCCL_DTYPES = {"half": "float16", "float": "float32", "double": "float64"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup bench",
        usage="rankup bench COLLECTIVE [nccl-tests' flags] [--backend NAME]... [torchrun's flags]",
        description="Measure a collective over a range of sizes, and check its values.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "collective", type=_collective, choices=COLLECTIVES, metavar="COLLECTIVE", help=", ".join(COLLECTIVES)
    )
    backend = parser.add_argument(
        "--backend",
        action="append",
        type=str.lower,
        metavar="NAME",
        help="repeat it to compare (default: nccl, or gloo without a GPU, and rankup)",
    )
    vars(backend)["completions"] = ("nccl", "gloo", "rankup")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="of the tensors (default: cuda beside nccl)"
    )
    add = parser.add_argument_group("nccl-tests' flags").add_argument
    add("-b", "--minbytes", type=_size, metavar="SIZE", help="the first size, such as 8, 64K or 1G (8)")
    add("-e", "--maxbytes", type=_size, metavar="SIZE", help="the last size (64M)")
    add("-f", "--stepfactor", type=int, metavar="N", help="multiply the size by N (2)")
    add("-i", "--stepbytes", type=_size, default=0, metavar="SIZE", help="add SIZE instead")
    add("-n", "--iters", type=int, default=Plan.iterations, metavar="N", help="timed calls (%(default)s)")
    add(
        "-w",
        "--warmup_iters",
        type=int,
        default=Plan.warmups,
        metavar="N",
        help="untimed calls (%(default)s)",
    )
    add("-c", "--check", type=int, default=Plan.checks, metavar="N", help="checked calls (%(default)s)")
    add("-o", "--op", choices=OPERATIONS, default=Plan.op, help="the reduction (%(default)s)")
    add(
        "-d",
        "--datatype",
        choices=(*ELEMENT_BYTES, *_NCCL_DTYPES),
        default=Plan.dtype,
        metavar="TYPE",
        help="%(choices)s (%(default)s)",
    )
    add("-r", "--root", type=int, default=Plan.root, metavar="RANK", help="the root (%(default)s)")
    add(
        "-T",
        "--timeout",
        type=seconds,
        default=Plan.timeout,
        metavar="S",
        help="give up on a size after S seconds (120)",
    )
    add("-g", "--ngpus", type=int, default=1, help=argparse.SUPPRESS)
    add_spec_options(parser)
    add_report_options(parser)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    plan, spec = _plan(args), find_spec(args)
    if spec.max_nodes == 1 and not setting(args, "nproc_per_node"):
        # One rank alone, torchrun's default, would measure nothing.
        spec = dataclasses.replace(spec, nproc=(plan.device == "cuda" and gpus.visible_count()) or 2)
    speaks = speaks_for_all(args, spec)
    with progress(f"Measuring {plan.collective}") as update:
        report = bench(plan, spec, say=print_note if speaks else lambda _: None, progress=update)
    return deliver(report, args, show=speaks)


def _plan(args: argparse.Namespace) -> Plan:
    if args.ngpus != 1:
        raise UsageError(f"each rank drives one GPU: use --nproc-per-node {args.ngpus} in place of -g")
    if args.stepbytes and args.stepfactor is not None:
        raise UsageError("give -f or -i, not both")
    backends = args.backend or ["nccl" if args.device != "cpu" and gpus.visible_count() else "gloo", "rankup"]
    smallest = Plan.smallest if args.minbytes is None else args.minbytes
    return Plan(
        collective=args.collective,
        backends=tuple(dict.fromkeys(backends)),
        device=args.device or ("cuda" if "nccl" in backends else "cpu"),
        smallest=smallest,
        largest=max(Plan.largest, smallest) if args.maxbytes is None else args.maxbytes,
        factor=Plan.factor if args.stepfactor is None else args.stepfactor,
        step=args.stepbytes,
        iterations=args.iters,
        warmups=args.warmup_iters,
        checks=args.check,
        dtype=_NCCL_DTYPES.get(args.datatype, args.datatype),
        op=args.op,
        root=args.root,
        timeout=args.timeout,
    )


def _collective(text: str) -> str:
    """Takes `allreduce`, `all-to-all` and nccl-tests' `all_reduce_perf` too."""
    bare = re.sub("[-_]", "", text.lower().removesuffix("_perf"))
    return next((name for name in COLLECTIVES if name.replace("_", "") == bare), text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*(?:([KMG])I?)?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"must be a size such as 8, 64K, 32M or 1G, not {text!r}")
    return int(float(match[1]) * {None: 1, "K": 2**10, "M": 2**20, "G": 2**30}[match[2]])
