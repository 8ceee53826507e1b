"""`phases.py PHASE...`: two ranks go through each phase until a file of its name exists."""

import pickle
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.05)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        if rank == 1:
            print("in loader", flush=True)
            wait_for_file("loader")
        return torch.ones(4)


def announce(name):
    dist.barrier()
    if rank == 1:
        print(f"in {name}", flush=True)


def steady():
    """Healthy, though each rank is nearly always at one line."""
    announce("steady")
    over = torch.zeros(1)
    while not over:
        if rank == 1:
            time.sleep(0.3)
            over += Path("steady").exists()
        dist.all_reduce(over)


def pipeline():
    announce("pipeline")
    over = torch.zeros(1)
    while not over:
        if rank == 1:
            time.sleep(0.3)
            over += Path("pipeline").exists()
            dist.send(over, 0)
        else:
            dist.recv(over, 1)


def backward():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(4)).sum()
    announce("backward")
    if rank == 1:
        wait_for_file("backward")
    loss.backward()


def loader():
    for batch in torch.utils.data.DataLoader(Samples(), num_workers=1, multiprocessing_context="fork"):
        dist.all_reduce(batch)


def dump():
    """Gloo's thread marks a barrier as finished a moment after it has returned."""
    while True:
        trace = torch._C._distributed_c10d._dump_fr_trace()
        entries = pickle.loads(trace)["entries"]
        if all(each["retired"] for each in entries if "barrier" in each["profiling_name"]):
            return Path(f"trace_{rank}").write_bytes(trace)
        time.sleep(0.01)


def dumped():
    """Only the recorders show which collective rank 0 waits for."""
    announce("about to dump")
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(4), async_op=True, group=group) if rank == 0 else None
    dist.barrier()
    dump()
    announce("dumped")
    if work is None:
        wait_for_file("dumped")
        work = dist.all_reduce(torch.ones(4), async_op=True, group=group)
    work.wait()


def outdated():
    """Rank 1's dump has it in a collective, which it has since left."""
    group = dist.new_group()
    if rank == 1:
        work = dist.all_reduce(torch.ones(4), async_op=True, group=group)
        dump()
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(4), group=group)
        work = dist.all_reduce(torch.ones(4), async_op=True, group=group)
        dump()
    announce("outdated")
    if rank == 1:
        wait_for_file("outdated")
        work = dist.all_reduce(torch.ones(4), async_op=True, group=group)
    work.wait()


for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGTERM}:
    signal.signal(number, lambda number, _: print(f"got signal {number}", flush=True))
dist.init_process_group("gloo")
rank = dist.get_rank()
for phase in sys.argv[1:]:
    globals()[phase]()
dist.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
print(f"rank {rank} has finished", flush=True)
