"""`hangs.py SCENARIO...`: jobs in which rank 1 is late, or strays from the others.

Rank 1 is late until a file named after the scenario exists. Each scenario waits at a line of its own.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from device import take_gpu
from torch.nn.parallel import DistributedDataParallel


class Scenarios:
    def __init__(self, device):
        self.device, self.rank, self.size = device, dist.get_rank(), dist.get_world_size()
        self.name = ""

    def run(self, name):
        self.name = name
        getattr(self, name)()
        self.synchronize()

    def ones(self, count):
        return torch.ones(count, device=self.device)

    def synchronize(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def load_batch(self):
        while self.rank == 1 and not Path(self.name).exists():
            time.sleep(0.05)

    def warm_up(self, group=None):
        for _ in range(2):
            dist.all_reduce(self.ones(4), group=group)
        self.synchronize()

    def ring(self):
        return [
            dist.P2POp(dist.isend, self.ones(4), (self.rank + 1) % self.size),
            dist.P2POp(dist.irecv, self.ones(4), (self.rank - 1) % self.size),
        ]

    def warm_up_ring(self):
        self.warm_up()
        for _ in range(2):
            for work in dist.batch_isend_irecv(self.ring()):
                work.wait()
        self.synchronize()

    # Rank 1 is late, and the job then ends well.

    def first_collective(self):
        self.load_batch()
        dist.all_reduce(self.ones(4))

    def ddp_set_up(self):
        group = dist.new_group()
        model = torch.nn.Linear(4, 4).to(self.device)
        self.load_batch()
        DistributedDataParallel(model, process_group=group)

    def ddp(self):
        model = DistributedDataParallel(torch.nn.Linear(4, 4).to(self.device))
        for _ in range(3):
            model(self.ones(4)).sum().backward()
        self.synchronize()
        loss = model(self.ones(4)).sum()
        self.load_batch()
        loss.backward()

    def in_a_batch(self):
        self.warm_up_ring()
        self.load_batch()
        for work in dist.batch_isend_irecv(self.ring()):
            work.wait()
        self.synchronize()
        dist.barrier()

    def after_a_batch(self):
        self.warm_up_ring()
        self.load_batch()
        dist.all_reduce(self.ones(4))

    def first_send(self):
        self.warm_up()
        self.load_batch()
        if self.rank == 0:
            dist.recv(self.ones(4), 1)
        elif self.rank == 1:
            dist.send(self.ones(4), 0)
        self.synchronize()

    def uneven_gather(self):
        self.warm_up()
        shards = [self.ones(2 + rank) for rank in range(self.size)]
        self.load_batch()
        dist.all_gather(shards, self.ones(2 + self.rank))
        self.synchronize()

    def cpu_ahead(self):
        self.warm_up()
        self.load_batch()
        for count in range(1, 31):
            dist.all_reduce(self.ones(count))

    def several_groups(self):
        """Each rank but the first two waits for the one before it, which waits itself."""
        pairs = [dist.new_group([rank, rank + 1], group_desc="mesh_tp") for rank in range(self.size - 1)]
        mine = [pair for first, pair in enumerate(pairs) if self.rank in (first, first + 1)]
        for pair in mine:
            self.warm_up(pair)
        self.load_batch()
        for pair in mine:
            dist.all_reduce(self.ones(4), group=pair)
        dist.barrier()

    # These never end.

    def unequal_gather(self):
        self.warm_up()
        count = 6 if self.rank == 1 else 4
        dist.all_gather_into_tensor(self.ones(count * self.size), self.ones(count))

    def unequal_scatter(self):
        self.warm_up()
        count = 6 if self.rank == 1 else 4
        dist.reduce_scatter_tensor(self.ones(count), self.ones(count * self.size))

    def unequal_coalesced(self):
        self.warm_up()
        with dist._coalescing_manager():
            for count in (2, 6 if self.rank == 1 else 4):
                dist.all_gather_into_tensor(self.ones(count * self.size), self.ones(count))

    def extra_barrier(self):
        self.warm_up_ring()
        if self.rank == 1:
            dist.barrier()
        dist.all_reduce(self.ones(4))

    def opposite_order(self):
        """Ranks 0 and 1 enter two groups in opposite order, and the others wait behind them."""
        groups = [dist.new_group([0, 1]) for _ in range(2)]
        if self.rank < 2:
            for group in groups:
                self.warm_up(group)
        self.warm_up()
        if self.rank < 2:
            for group in groups if self.rank else reversed(groups):
                dist.all_reduce(self.ones(4), group=group)
        dist.barrier()

    def both_receive(self):
        self.first_send()
        if self.rank < 2:
            dist.recv(self.ones(4), 1 - self.rank)
            dist.send(self.ones(4), 1 - self.rank)
        dist.barrier()

    def steady(self):
        """For a GPU to stop in."""
        self.warm_up()
        print(f"rank {self.rank} is training", flush=True)
        while True:
            for _ in range(4):
                dist.all_reduce(self.ones(4))
            self.synchronize()
            time.sleep(0.05)


def join(backend):
    device = take_gpu() if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend)
    return Scenarios(device)


if __name__ == "__main__":
    scenarios = join(os.environ.get("JOB_BACKEND", "nccl"))
    for name in sys.argv[1:]:
        scenarios.run(name)
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {scenarios.rank} has finished", flush=True)
