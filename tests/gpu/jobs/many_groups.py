"""`many_groups.py BACKEND` makes groups in every way, checks a sum on each, and says who served the GPU."""

import sys

import torch
import torch.distributed as dist
from device import take_gpu
from torch.distributed.device_mesh import init_device_mesh

device = take_gpu()
backend = sys.argv[1]
dist.init_process_group(backend, device_id=device)
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
# Where it serves "nccl", the newer backend also goes by its own name.
name = "nccl2" if torch.__version__ >= "2.16" and ":" not in backend else backend
groups = [
    dist.group.WORLD,
    dist.new_group(),
    dist.new_group(backend=name, pg_options=options),
    dist.split_group(split_ranks=[[0, 1]]),
    init_device_mesh("cuda", (1, 2)).get_group(1),
]
for group in groups:
    for place in (device, "cpu") if "cpu:" in backend else (device,):
        value = torch.ones(4, device=place)
        dist.all_reduce(value, group=group)
        assert value.tolist() == [2] * 4
sys.stdout.write(f"backends {' '.join({dist.get_backend(group) for group in groups})}\n")
dist.destroy_process_group()
