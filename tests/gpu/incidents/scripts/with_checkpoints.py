"""Goes on from the checkpoint that its argument names, if there is one."""

import os
import sys
import time
from pathlib import Path

import torch
from training import finish, fit, make_model, make_samples

STEPS = 40

checkpoint, gpu = Path(sys.argv[1]), int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
torch.distributed.init_process_group("nccl")
rank, samples, first = torch.distributed.get_rank(), make_samples(STEPS), 0
model = torch.nn.parallel.DistributedDataParallel(make_model().cuda(), device_ids=[gpu])
if checkpoint.exists():
    first, state = torch.load(checkpoint)
    model.load_state_dict(state)
    print(f"rank {rank} goes on from step {first}\n", end="", flush=True)

for step in range(first, STEPS):
    weights = fit(model, samples[step : step + 1, rank].cuda())
    if rank == 0 and step % 5 == 4:
        torch.save((step + 1, model.state_dict()), checkpoint.with_suffix(".draft"))
        checkpoint.with_suffix(".draft").replace(checkpoint)
        print(f"saved step {step + 1}\n", end="", flush=True)
    time.sleep(0.1)  # stands for the step's work
finish(weights, samples)
