"""DDP whose rank 1 never comes to the backward pass of one step, while rank 0's CPU runs ahead of its GPU.

In step 3 rank 1 hangs. In step 5 rank 0's communicator is aborted, as by the watchdog, and then rank 1 dies.
Each happens once. A restart compares what it loads with the same steps on the CPU.
"""

import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from device import take_gpu

import rankup

device = take_gpu()
dist.init_process_group("nccl", device_id=device)
rank = dist.get_rank()


def batch(step, of_rank):
    return torch.randint(1, 9, (4, 64), generator=torch.Generator().manual_seed(step * 10 + of_rank)).float()


def is_right(steps):
    """Whole numbers and halves, so that the order of a sum makes no difference."""
    right, momentum = torch.ones(64, 64), 0
    for each in range(1, steps + 1):
        momentum = momentum / 2 + (batch(each, 0) + batch(each, 1)).sum(0) / 2
        right -= momentum
    return torch.equal(model.weight.cpu(), right)


def save(steps):
    if rank == 0:
        torch.save((steps, model.state_dict(), optimizer.state_dict()), "last.pt")


def is_first_time(name):
    was_there = Path(f"{name}-{rank}").exists()
    Path(f"{name}-{rank}").touch()
    return not was_there


model = torch.nn.Linear(64, 64, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.to(device).parameters(), 1.0, momentum=0.5, foreach=False)
done = 0
if Path("last.pt").exists():
    done, weights, moments = torch.load("last.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    print(f"step {done} is {'right' if is_right(done) else 'wrong'}", flush=True)
ddp = torch.nn.parallel.DistributedDataParallel(model)
batches = {step: batch(step, rank).to(device) for step in range(1, 8)}

for step in range(done + 1, 8):
    aborts = step == 5 and is_first_time("abort")
    if step == 3 and is_first_time("hang") and rank == 1:
        time.sleep(3600)
    while aborts and rank == 1:
        time.sleep(0.05)
        if Path("aborted").exists():
            os.kill(os.getpid(), signal.SIGKILL)
    if aborts:
        (watchdog := threading.Timer(2, dist.group.WORLD.abort)).start()
    try:
        optimizer.zero_grad()
        ddp(batches[step]).sum().backward()
        optimizer.step()
        rankup.step_done(save, step)
    except RuntimeError:
        if not aborts:
            raise
    if aborts:
        watchdog.join()
        print(
            f"after the abort the weights are {'intact' if is_right(4) or is_right(5) else 'spoilt'}",
            flush=True,
        )
        Path("aborted").touch()
        time.sleep(3600)

print(f"the end is {'right' if is_right(7) else 'wrong'}", flush=True)
dist.destroy_process_group()
