"""A hand-written loop, whose rank 0 saves every 10 steps. See faults.py, and --help."""

import argparse
import os
import signal
import sys
import time

import faults
import torch
import torch.distributed as dist
from torch import nn

import rankup

parser = argparse.ArgumentParser()
parser.add_argument("--loads", default="all", choices=["all", "weights", "nothing"])
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--every", type=int, default=10)
parser.add_argument("--pace", type=float, default=0.0, help="seconds that stand for a step's work")
parser.add_argument("--pace-from", type=int, default=0, help="the first attempt hurries to this step")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--own-handler", action="store_true", help="save on SIGTERM")
parser.add_argument("--in-place", action="store_true", help="write over the checkpoint")
args = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
step = 0
if os.path.exists("last.pt") and args.loads != "nothing":
    saved = torch.load("last.pt")
    step = saved["step"]
    model.load_state_dict(saved["model"])
    if args.loads == "all":
        optimizer.load_state_dict(saved["optimizer"])
        schedule.load_state_dict(saved["schedule"])
has_resumed = step > 0
ddp = nn.parallel.DistributedDataParallel(model)
model[0].weight.register_hook(lambda _: faults.strike(step + 1, "backward"))


def save(done):
    if rank == 0:
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "step": done}, "last.pt" if args.in_place else "next.pt")
        if args.in_place:
            size = os.path.getsize("last.pt")
            with open("last.pt", "r+b") as file:
                rest = file.read()[size // 2 :]
                file.truncate(size // 2)
                faults.strike(done, "save")
                file.seek(size // 2)
                file.write(rest)
        else:
            faults.strike(done, "save")
            os.replace("next.pt", "last.pt")


def on_sigterm(*_):
    save(step)
    print("saved by the script's handler", flush=True)
    sys.exit(0)


if args.own_handler:
    signal.signal(signal.SIGTERM, on_sigterm)
batches = [
    torch.randn(4, 8, generator=torch.Generator().manual_seed(each * 100 + rank))
    for each in range(step, args.steps)
]
for batch in torch.utils.data.DataLoader(batches, batch_size=None, num_workers=args.workers):
    batch = batch.to(device)
    time.sleep(args.pace if step >= args.pace_from or has_resumed else 0)
    faults.strike(step + 1, "forward")
    (ddp(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    faults.strike(step + 1, "update")
    schedule.step()
    optimizer.zero_grad()
    step += 1
    rankup.step_done(save, step)
    if rank == 0 and os.environ.get("TIMES"):
        print(f"step {step} at {time.time()}", flush=True)
    if step % args.every == 0:
        save(step)

if rank == 0:
    print(f"weights {faults.digest(model)}", flush=True)
dist.barrier()
time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
