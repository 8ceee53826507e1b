"""`rankup check`: the preflight alone."""

from __future__ import annotations

import argparse
from dataclasses import replace

from rankup.cli import reporting
from rankup.launchers import flags
from rankup.phrases import print_note

_EXAMPLES = """\
examples:
  rankup check                        this machine, with a rank for each GPU
  rankup check --backend gloo --json
  rankup check --nnodes 2 --node-rank 0 --master-addr node0 --nproc-per-node 8
                                      on each node, with its own --node-rank
  srun rankup check --path /scratch/checkpoints --report check.html

Nothing is changed. A remedy marked as verified has passed the same all-reduce; 'rankup run' applies it.
Exit status: 0 if the job can run as it is, 1 if not, 2 for a wrong call."""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup check",
        description="Tests the hosts, the network and a real all-reduce. After a failure, it finds the\n"
        "smallest set of settings that works. Else it times each CPU, GPU and link beside its\n"
        "peers, and names the weak ones.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--backend",
        choices=("nccl", "gloo", "rankup"),
        help="the backend to test (default: gloo, and nccl where there are GPUs)",
    )
    parser.add_argument(
        "--min-busbw",
        type=flags.bandwidth,
        metavar="GB/S",
        help="refuse a repair with less bus bandwidth than this",
    )
    parser.add_argument(
        "--no-torch",
        action="store_true",
        help="for a job without torch: leave out the all-reduce and the timing",
    )
    parser.add_argument(
        "--path",
        action="append",
        default=[],
        metavar="DIR",
        help="a directory in which the job will write, such as that of its checkpoints; repeatable",
    )
    reporting.add_report_options(parser)
    flags.add_spec_options(parser)
    flags.add_passing_options(parser)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)

    from rankup.launchers.spec import find_spec, speaks_for_all
    from rankup.preflight import session
    from rankup.render.progress import progress

    spec = find_spec(args)
    if spec.max_nodes == spec.nproc == 1 and not flags.setting(args, "nproc_per_node"):
        # torchrun's default of one rank would test no link at all.
        spec = replace(spec, nproc=session.default_ranks())
    speaks = speaks_for_all(args, spec)
    say = print_note if speaks else lambda _: None
    with progress("Checking") as update:
        report = session.check_spec(
            spec,
            backend=args.backend,
            min_busbw=args.min_busbw,
            probe_torch=not args.no_torch,
            say=say,
            progress=update,
            paths=args.path,
        )
    return reporting.deliver(report, args, show=speaks)
