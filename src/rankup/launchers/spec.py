"""Where a node learns the shape of its job: from its flags, else from the scheduler that started it."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from rankup.errors import UsageError
from rankup.host import gpus
from rankup.job.spec import JobSpec
from rankup.launchers import flags
from rankup.launchers.schedulers import Task, find_task, master_address


def scheduled_task(args: argparse.Namespace) -> Task | None:
    if not flags.places_nodes(args):
        return find_task()
    # With --recover, --nnodes alone says how many of srun's tasks train. The others are spares.
    by_hand = any(flags.setting(args, name) for name in ("rdzv_endpoint", "node_rank", "standalone"))
    task = find_task() if flags.recovers(args) and not by_hand else None
    return task if task and task.scheduler == "srun" else None


def find_spec(args: argparse.Namespace, script: str = "") -> JobSpec:
    spec, task = flags.read_spec(args, script), scheduled_task(args)
    if task is None:
        return spec
    env, visible = os.environ, gpus.visible_count()
    # A task that has a host to itself starts a rank for each GPU.
    fitting = env.get("NPROC_PER_NODE") or str(max(visible, 1) if task.local_count == 1 else 1)
    port = flags.setting(args, "master_port", env.get("MASTER_PORT", str(task.port)))
    sized = bool(flags.setting(args, "nnodes"))
    size = min(spec.max_nodes, task.count) if sized else task.count
    if sized and size < (spec.shrinks_to or spec.nnodes):
        raise UsageError(f"--nnodes asks for more than the {task.count} tasks that srun has started")
    return replace(
        spec,
        nnodes=size,
        extra_nodes=0,
        shrinks_to=min(spec.shrinks_to or spec.nnodes, size) if sized else 0,
        node_rank=task.index if task.index < size else None,
        spare=task.index >= size,
        nproc=flags.count_ranks(flags.setting(args, "nproc_per_node", fitting)),
        first_local_rank=_first_gpu(task, visible),
        master_addr=master_address(task, flags.setting(args, "master_addr", env.get("MASTER_ADDR", ""))),
        master_port=flags.whole_number("MASTER_PORT", port),
        job_id=spec.job_id or task.job_id,
        scheduled=bool(task.job_id) and not spec.job_id,
    )


def _first_gpu(task: Task, visible: int) -> int:
    """Scripts take LOCAL_RANK for the number of their GPU, and a task numbers only those that it sees."""
    if not visible:
        return task.local_index
    return 0 if visible == task.own_gpus else task.local_index % visible


def speaks_for_all(args: argparse.Namespace, spec: JobSpec) -> bool:
    """srun and mpirun join the output of all their tasks, so only the first should print a report."""
    task = scheduled_task(args)
    return not (task and task.joins_output and spec.node_rank)
