"""`paced_job.py PLAN`: a training job whose work is mostly sleep, shaped by PLAN, a JSON form of `Plan`.

Under torchrun it is one rank. Alone it forks all of them, which saves importing torch in each.
"""

import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from paced_plan import Plan


class Trainer:
    def __init__(self, plan):
        self.plan, self.rank, self.size = plan, dist.get_rank(), dist.get_world_size()
        self.device = torch.device("cuda" if plan.backend == "nccl" else "cpu")
        self.random = random.Random(f"{plan.seed}/{self.rank}")
        self.tensor, self.started, self.owed = torch.ones(64, device=self.device), time.monotonic(), 0.0
        self.step = getattr(self, f"prepare_{plan.shape}")()
        self.batches = iter(torch.utils.data.DataLoader(range(10**7), collate_fn=self.read_batch))
        if plan.where == "gc" and self.rank == plan.slow_rank:
            self.garbage = [[] for _ in range(100_000)]

    @property
    def elapsed(self):
        return time.monotonic() - self.started

    def work(self, share):
        plan = self.plan
        seconds = plan.step * share * max(self.random.gauss(1, plan.jitter), 0.1)
        if self.rank == plan.slow_rank and plan.onset <= self.elapsed < plan.recovery:
            self.owed += seconds * plan.slowness
        if plan.habit == "warm-up" and self.rank == plan.seed % self.size and self.elapsed < 8:
            seconds *= 2
        # The neighbour moves on to another rank every few seconds.
        if (
            plan.noisy
            and random.Random(f"{plan.seed}/{self.elapsed // 2}").randrange(4 * self.size) == self.rank
        ):
            seconds *= 1.6
        if plan.on_device:
            self.launch(seconds + self.take_owed())
        else:
            time.sleep(seconds + (self.take_owed() if plan.where == "code" else 0))

    def launch(self, seconds):
        """A kernel that takes that long."""
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        c = ctypes.CDLL(None)
        assert c.cudaLaunchHostFunc(stream, c.usleep, ctypes.c_void_p(int(seconds * 1e6))) == 0

    def take_owed(self):
        owed, self.owed = self.owed, 0.0
        return owed

    def read_batch(self, indices):
        time.sleep(self.take_owed() if self.plan.where == "loader" else 0)
        return indices

    def collect_garbage(self):
        while self.plan.where == "gc" and self.owed > 0:
            before = time.monotonic()
            gc.collect()
            self.owed -= time.monotonic() - before

    def my_group(self, groups):
        return dist.new_subgroups_by_enumeration(groups)[0]

    def grid_groups(self, width):
        rows = [list(range(first, first + width)) for first in range(0, self.size, width)]
        return self.my_group(rows), self.my_group([list(column) for column in zip(*rows, strict=True)])

    def prepare_ddp(self):
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(self.device)
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)

        def step():
            self.work(1)
            loss = model(self.tensor).sum()
            if self.plan.habit == "reads the loss" or (self.plan.habit == "rank 0 logs" and self.rank == 0):
                self.last_loss = float(loss.detach())
            loss.backward()

        return step

    def prepare_blocking(self):
        def step():
            for _ in range(2):
                self.work(1 / 2)
                dist.all_reduce(self.tensor, dist.ReduceOp.MAX)

        return step

    def prepare_grid(self):
        pair, replicas = self.grid_groups(2)

        def step():
            for _ in range(2):
                self.work(1 / 2)
                dist.all_reduce(self.tensor, dist.ReduceOp.MAX, group=pair)
            dist.all_reduce(self.tensor, dist.ReduceOp.MAX, group=replicas)

        return step

    def prepare_pipeline(self):
        plan, microbatches = self.plan, 4
        pipeline, replicas = self.grid_groups(plan.stages)
        group, stage = pipeline if plan.pipeline_groups else None, self.rank % plan.stages
        share = (1 + plan.imbalance * (stage == plan.stages - 1)) / (2 * microbatches)

        def step():
            for direction in (1, -1):
                for _ in range(microbatches):
                    if 0 <= stage - direction < plan.stages:
                        dist.recv(self.tensor, self.rank - direction, group=group)
                        self.synchronize()
                    self.work(share)
                    if 0 <= stage + direction < plan.stages:
                        dist.isend(self.tensor, self.rank + direction, group=group).wait()
            dist.all_reduce(self.tensor, dist.ReduceOp.MAX, group=replicas)
            dist.all_reduce(self.tensor, dist.ReduceOp.MAX, group=pipeline)

        return step

    def synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def save_checkpoint(self):
        time.sleep(2)

    def train(self):
        print(f"rank {self.rank} is training", flush=True)
        self.started, steps = time.monotonic(), 0
        done = torch.zeros(1, device=self.device)
        while not done.item():
            next(self.batches)
            self.collect_garbage()
            self.step()
            steps += 1
            if self.rank == 0 and self.plan.habit == "checkpoint" and steps % int(5 / self.plan.step) == 0:
                self.save_checkpoint()
            if self.rank == 0 and self.plan.habit == "evaluation" and steps % 20 == 0:
                time.sleep(8 * self.plan.step)  # with no function whose name gives it away
            done.fill_(self.elapsed > self.plan.seconds or Path("stop").exists())
            dist.all_reduce(done)
        print(f"rank {self.rank} has made {steps} steps", flush=True)


def run_rank(plan, **place):
    gc.freeze()
    if plan.backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(plan.backend, **place)
    Trainer(plan).train()
    dist.barrier()
    dist.destroy_process_group()


def fork_ranks(plan):
    if plan.shape == "ddp":
        importlib.import_module("torch._dynamo")  # or DDP would, in each rank
    place = {"init_method": f"file://{Path('store').absolute()}", "world_size": plan.ranks}
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=run_rank, args=(plan,), kwargs={"rank": rank, **place}
        )
        for rank in range(plan.ranks)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    (run_rank if "RANK" in os.environ else fork_ranks)(Plan(**json.loads(sys.argv[1])))
