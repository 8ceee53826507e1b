"""`job.py SEED`: the job of that plan. It knows nothing of rankup, and keeps a journal of what it does."""

import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.soak import checkpoints, files
from tests.soak.plan import COLLECTIVE, SAVE_EVERY, STEPS, draw

plan = draw(int(sys.argv[1]))


def train():
    dist.init_process_group("gloo")
    rank, timeout = dist.get_rank(), timedelta(seconds=plan.timeout)
    group, saving_group = dist.new_group(timeout=timeout), dist.new_group(timeout=timeout)
    saved = [each["step"] for each in files.read_journal() if each["event"] == "end"]
    agreed = torch.tensor([time.time_ns(), max(saved, default=0)])
    dist.broadcast(agreed, 0)
    attempt, step = agreed.tolist()
    who = {"attempt": attempt, "rank": rank, "host": socket.gethostname(), "pid": os.getpid()}
    saves, target = plan.every_rank_saves or rank == 0, checkpoints.target_of(plan, rank)
    files.record("start", **who, step=step)
    if saves:
        files.record("found", **who, target=target, step=checkpoints.step_in(plan, Path(target)))
    writer = checkpoints.Writer(plan, who, saving_group)

    def on_sigterm(*_):
        writer.write(step)
        writer.wait()
        os._exit(143)

    if saves and plan.saves_on_sigterm:
        signal.signal(signal.SIGTERM, on_sigterm)
    while step < STEPS:
        if (order := Path(f"raise-{os.getpid()}")).exists():
            raise ValueError(f"bad sample in {order}")
        dist.all_reduce(torch.ones(1), group=group)
        time.sleep(0.1)
        step += 1
        files.record("step", **who, step=step)
        if saves and step % SAVE_EVERY == 0 and (step < STEPS or plan.method in COLLECTIVE):
            writer.write(step)
    writer.wait()
    dist.barrier(group)
    time.sleep(0.2)  # Gloo can abort if its thread is still letting go of the last call.
    dist.destroy_process_group()
    if saves and plan.method not in COLLECTIVE:
        writer.write(step)
        writer.wait()
    files.record("finished", **who, step=step)


def train_forked(local_rank):
    rank = int(os.environ["NODE_RANK"]) * plan.ranks_per_host + local_rank
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(plan.size))
    train()


if "RANK" in os.environ:
    train()
else:
    torch.multiprocessing.start_processes(train_forked, nprocs=plan.ranks_per_host, start_method="fork")
