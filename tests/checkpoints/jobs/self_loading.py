"""`self_loading.py accelerate|deepspeed`: it saves every 10 steps, and has that library load the newest."""

import os
import sys
import time

import faults
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer, step = torch.optim.AdamW(model.parameters(), 1e-2), 0
faults.before_each_write(lambda _: step)

if sys.argv[1] == "accelerate":
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration("out", automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    wrapped, optimizer = accelerator.prepare(model, optimizer)
    if os.path.isdir("out/checkpoints"):
        accelerator.load_state()
        project.iteration = len(os.listdir("out/checkpoints"))
        step = 10 * project.iteration
    backward, save = accelerator.backward, accelerator.save_state

    def update():
        optimizer.step()
        optimizer.zero_grad()
else:
    import deepspeed

    # Its optional shared-memory kernel would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    wrapped, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    wrapped.load_checkpoint("out")
    step, backward, update = wrapped.global_steps, wrapped.backward, wrapped.step

    def save():
        wrapped.save_checkpoint("out")


while step < 30:
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + faults.RANK))
    backward((wrapped(batch) - batch.sum(1, keepdim=True)).square().mean())
    update()
    step += 1
    if step % 10 == 0:
        save()

if faults.RANK == 0:
    print(f"weights {faults.digest(model)}", flush=True)
torch.distributed.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
torch.distributed.destroy_process_group()
