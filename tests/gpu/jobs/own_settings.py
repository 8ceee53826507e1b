"""A job that sets the variables in its arguments for itself. FIRST_GPU moves its ranks to later GPUs."""

import os
import sys

import torch
import torch.distributed as dist

os.environ.update(each.split("=", 1) for each in sys.argv[1:])
gpu = torch.device("cuda", int(os.environ.get("FIRST_GPU", 0)) + int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=gpu)
values = torch.ones(1 << 16, device=gpu)
dist.all_reduce(values)
assert values.eq(dist.get_world_size()).all()
names = sorted(name for name in os.environ if name.startswith("NCCL_") and "DEBUG" not in name)
print(f"summed on {dist.get_backend()} with {[f'{name}={os.environ[name]}' for name in names]}\n", end="")
dist.destroy_process_group()
