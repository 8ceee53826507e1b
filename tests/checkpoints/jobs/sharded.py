"""FSDP2 with torch.distributed.checkpoint. It saves every 10 steps, and loads the highest it finds."""

import os
import time

import faults
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import rankup

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(done):
    dcp.save(state(), checkpoint_id=f"out/step-{done}")


os.makedirs("out", exist_ok=True)
step = max((int(name.partition("-")[2]) for name in os.listdir("out")), default=0)
if step:
    dcp.load(loaded := state(), checkpoint_id=f"out/step-{step}")
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
write = torch.save
torch.save = lambda *args, **kwargs: (faults.strike(step, "save"), write(*args, **kwargs))
while step < 30:
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 100 + faults.RANK))
    faults.strike(step + 1, "forward")
    (model(batch) - batch[:, :2]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    rankup.step_done(save, step)
    if step % 10 == 0:
        save(step)

weights = faults.digest(model)
if faults.RANK == 0:
    print(f"weights {weights}", flush=True)
dist.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
