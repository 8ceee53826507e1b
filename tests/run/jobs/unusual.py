"""`unusual.py CASE`: jobs that look like trouble to a watcher. Each is held up until the file `go` exists."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


def hold():
    while not Path("go").exists():
        time.sleep(0.05)


def init():
    store = f"file://{os.path.abspath('store')}"
    dist.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)


def join():
    init()
    dist.all_reduce(torch.ones(1))
    return dist.get_rank()


def leave():
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()


class SlowToUnpickle:
    def __reduce__(self):
        return hold, ()


def unpickles_slowly():
    rank = join()
    dist.gather_object(SlowToUnpickle(), [None, None] if rank == 0 else None)
    leave()


def saves_in_a_thread():
    rank = join()
    group = dist.new_group()
    saver = threading.Thread(target=lambda: (rank or hold(), dist.barrier(group)))
    saver.start()
    if rank:
        saver.join()
    dist.all_reduce(torch.ones(1))
    saver.join()
    leave()


def outlives_its_function():
    rank = join()
    saver = threading.Thread(target=lambda: (rank or hold(), leave()))
    saver.start()
    if rank:
        saver.join()


def trains_in_a_thread():
    def train():
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 1:
            hold()
        dist.all_reduce(torch.ones(1))

    init()
    trainer = threading.Thread(target=train)
    trainer.start()
    while trainer.is_alive():
        time.sleep(0.05)
    leave()


class Samples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3 and os.environ["RANK"] == "1":
            hold()
        return float(index)


def loads_in_workers():
    join()
    for sample in torch.utils.data.DataLoader(Samples(), num_workers=2):
        dist.all_reduce(sample)
    leave()


def one_group_stays_busy():
    rank = join()
    group = dist.new_group()

    def beat():
        stop = torch.zeros(1)
        while not stop:
            stop += Path("go").exists()
            dist.all_reduce(stop, group=group)
            time.sleep(0.1)

    beating = threading.Thread(target=beat)
    beating.start()
    if rank == 1:
        hold()
    dist.all_reduce(torch.ones(1))
    beating.join()
    leave()


def be_a_rank(rank):
    os.environ["RANK"] = str(rank)
    globals()[sys.argv[1]]()


if __name__ == "__main__":
    # Forked, so that torch is imported once.
    torch.multiprocessing.start_processes(be_a_rank, nprocs=2, start_method="fork")
