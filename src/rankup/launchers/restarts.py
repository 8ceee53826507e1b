"""The flags for restarts and recovery, and what contradicts them."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace

from rankup.errors import UsageError
from rankup.job.settings import PolicySettings
from rankup.launchers import flags
from rankup.launchers.launcher import Launcher
from rankup.launchers.schedulers import find_task

RECOVERY_RESTARTS = 10
# An allocation does not grow, so under srun only a spare that is there already can come.
_REPLACE_WITHIN_UNDER_SRUN = 30.0


def seconds_or_never(text: str) -> float:
    """An argparse type."""
    try:
        return math.inf if text == "never" else flags.seconds(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number of seconds, or never, not {text!r}") from None


def settle(args: argparse.Namespace, launcher: Launcher) -> PolicySettings:
    """What the policy may do. It also tells `launcher` if this node is a spare."""
    spec = launcher.spec
    if args.recover and launcher.restarts_itself:
        raise UsageError("--recover needs static or c10d rendezvous: with etcd or a file, nodes cannot agree")
    max_restarts = 0 if launcher.restarts_itself else _max_restarts(args, launcher)
    if args.spare:
        _check_spare(args, launcher, max_restarts)
        spec = replace(spec, spare=True, node_rank=None)
    launcher.spec = replace(spec, movable=launcher.movable)
    task = find_task() if max_restarts else None
    under_srun = bool(task and task.scheduler == "srun")
    return PolicySettings(
        stall_after=None if args.stall_after == math.inf else args.stall_after,
        kill_after=None if args.kill_after == math.inf else args.kill_after,
        obeys_timeouts=bool(args.recover or args.kill_after) and args.kill_after != math.inf,
        max_restarts=max_restarts,
        recover=args.recover,
        jit_checkpoint=args.jit_checkpoint,
        check=not args.no_check,
        min_nodes=spec.shrinks_to or spec.nnodes,
        max_nodes=spec.max_nodes,
        replace_within=args.join_timeout or (_REPLACE_WITHIN_UNDER_SRUN if under_srun else spec.join_timeout),
        outage_limit=args.join_timeout or spec.join_timeout,
        grace=launcher.grace,
        excluded_nodes_stay=under_srun,
    )


def _max_restarts(args: argparse.Namespace, launcher: Launcher) -> int:
    if args.max_restarts is None:
        return launcher.max_restarts or (RECOVERY_RESTARTS if args.recover else 0)
    asked = flags.max_restarts(args)
    if args.recover and not asked:
        raise UsageError("--recover restarts the job, which --max-restarts 0 forbids")
    if launcher.max_restarts not in (0, asked):
        raise UsageError(
            f"--max-restarts is {asked} for rankup and {launcher.max_restarts} for torchrun: give one"
        )
    return asked


def _check_spare(args: argparse.Namespace, launcher: Launcher, max_restarts: int) -> None:
    if args.node_rank is not None:
        raise UsageError(
            "--spare goes in place of --node-rank: a spare gets the rank of the node that it replaces"
        )
    if not max_restarts:
        raise UsageError("--spare needs --recover or --max-restarts, here and on the job's other nodes")
    if launcher.spec.max_nodes == 1:
        raise UsageError("--spare needs a job of several nodes, since no node can replace node 0")
    if not launcher.movable:
        raise UsageError(
            "--spare cannot change the rank that this command has: start it when its node is lost"
        )
