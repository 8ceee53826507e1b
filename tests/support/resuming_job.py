"""`resuming_job.py STEPS [SECONDS]`: DDP that goes on from its own checkpoint, and knows nothing of rankup.

Before a step it waits while the file `pause-STEP` is there, and raises if `raise-STEP` is.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

steps, pace = int(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else 0.0
checkpoint = Path("checkpoint.pt")
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
first = 0
if checkpoint.exists():
    first, weights = torch.load(checkpoint)
    model.load_state_dict(weights)

for step in range(first, steps):
    if Path(f"pause-{step}").exists():
        print(f"rank {rank} pauses before step {step} as process {os.getpid()}", flush=True)
    while Path(f"pause-{step}").exists():
        time.sleep(0.02)
    if rank == 1 and Path(f"raise-{step}").exists():
        raise ValueError("bad sample")
    # Whole numbers, so that a sum is the same in whichever order the ranks are added.
    batch = torch.randint(-9, 9, (4, 8), generator=torch.Generator().manual_seed(step * 100 + rank))
    model(batch.float().to(device)).sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.999).sub_(parameter.grad, alpha=0.01)
    model.zero_grad()
    if step == first:
        who = f"rank {rank} of {dist.get_world_size()}"
        print(f"{who} trains from step {step} as process {os.getpid()} at {time.time()}", flush=True)
    if rank == 0 and step % 5 == 4:
        torch.save((step + 1, model.state_dict()), "checkpoint.tmp")
        os.replace("checkpoint.tmp", checkpoint)
    time.sleep(pace)  # stands for the step's work

digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters()))
print(f"weights {digest.hexdigest()[:16]}", flush=True)
dist.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
