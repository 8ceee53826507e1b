"""`evaluating_job.py TIMEOUT`: in the first attempt, rank 1 keeps rank 0 waiting until there is a file `go`.

They wait in a group with that timeout in seconds. The default group's is an hour.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
group = dist.new_group(timeout=timedelta(seconds=float(sys.argv[1])))
loss = torch.ones(4, device=device)


def evaluate():
    while (
        dist.get_rank() == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and not os.path.exists("go")
    ):
        time.sleep(0.05)


for step in range(3):
    if step == 2:
        evaluate()
    dist.all_reduce(loss, group=group if step else None)
    loss.sum().item()
time.sleep(0.05)
dist.destroy_process_group()
