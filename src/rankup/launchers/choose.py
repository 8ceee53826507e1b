"""Picks the adapter for a command line."""

from __future__ import annotations

import argparse
import shutil
from dataclasses import replace

from rankup.errors import UsageError
from rankup.job.spec import JobSpec
from rankup.launchers import flags, mpirun, servers, torchrun, words
from rankup.launchers.accelerate import Accelerate
from rankup.launchers.deepspeed import DeepSpeed
from rankup.launchers.launcher import Launcher
from rankup.launchers.schedulers import Task
from rankup.launchers.spawning import SpawningCommand
from rankup.launchers.spec import find_spec, scheduled_task
from rankup.launchers.task import ScheduledRank


def for_script(args: argparse.Namespace, unknown_flags: list[str], script: list[str]) -> Launcher:
    torchrun.require_script(args, script[0])
    spec, task = find_spec(args, script[0]), scheduled_task(args)
    if task and _is_one_rank(args, task) and spec.nproc == 1:
        return ScheduledRank(torchrun.as_one_rank(args, script), spec, task)
    launcher = torchrun.Torchrun(
        torchrun.installed(), args, [*unknown_flags, *script], spec, placed=bool(task)
    )
    launcher.shares_output = bool(task and task.joins_output)
    return launcher


def for_command(args: argparse.Namespace, argv: list[str]) -> Launcher:
    if not shutil.which(argv[0]):
        raise UsageError(f"{argv[0]}: no such program. For a Python script, leave out the --.")
    name, options_at = words.program(argv)
    # These launchers have flags of their own for the spec.
    own = JobSpec(join_timeout=args.join_timeout or JobSpec.join_timeout)
    if name == "accelerate" and argv[1:2] == ["launch"]:
        return Accelerate(argv, 2, own)
    if name in ("accelerate-launch", "accelerate.commands.launch"):
        return Accelerate(argv, options_at, own)
    if name in ("deepspeed", "deepspeed.launcher.runner"):
        return DeepSpeed(argv, options_at, own)
    if name in ("torchrun", "torch.distributed.run"):
        return torchrun.from_command(argv, options_at, args)
    if mpirun.is_mpirun(argv):
        return mpirun.Mpirun(argv, own)
    task = scheduled_task(args)
    launcher: Launcher
    if server := servers.named(name, argv[options_at:]):
        launcher = server(argv, options_at, own)
    elif task and _is_one_rank(args, task) and not flags.setting(args, "nproc_per_node"):
        return ScheduledRank(argv, replace(find_spec(args), nproc=1), task)
    else:
        launcher = SpawningCommand(args, argv)
    launcher.shares_output = bool(task and task.joins_output)
    return launcher


def _is_one_rank(args: argparse.Namespace, task: Task) -> bool:
    """With --nnodes, a task is a node, whose rank may change."""
    return task.scheduler != "Kubernetes" and not flags.setting(args, "nnodes")
