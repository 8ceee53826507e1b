"""Trains until the file `end` exists. Rank 1 hangs while `hang` does, and raises once on `raise`."""

import time
from pathlib import Path

import torch
import torch.distributed as dist


def load_batch():
    time.sleep(0.02)
    while dist.get_rank() == 1 and Path("hang").exists():
        time.sleep(0.05)
    if dist.get_rank() == 1 and Path("raise").exists():
        Path("raise").unlink()
        raise ValueError("$(touch injected) \x1b[31m'sample'")


dist.init_process_group("gloo")
over = torch.zeros(1)
while not over:
    load_batch()
    dist.all_reduce(over.fill_(Path("end").exists()))
dist.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
