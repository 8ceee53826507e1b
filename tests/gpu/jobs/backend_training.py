"""A script written for NCCL; its argument is the backend. It must train as one process with all data."""

import sys

import torch
import torch.distributed as dist
from device import take_gpu
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 33), nn.Tanh(), nn.Linear(33, 2)).to(device)


def train(model, inputs):
    """The outputs for every rank's inputs afterwards."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(4):
        optimizer.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(data).cpu()


def sharded(mesh):
    model = build()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def replicated():
    return DistributedDataParallel(build(), [device.index], bucket_cap_mb=0.0001)


device = take_gpu()
dist.init_process_group(sys.argv[1], device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()
data = torch.randn(size, 8, 16, generator=torch.Generator().manual_seed(1)).to(device)
expected = train(build(), data)

# With `device_id`, torch splits the default group for a mesh of two dimensions.
flat = init_device_mesh("cuda", (size,))
hybrid = init_device_mesh("cuda", (1, size), mesh_dim_names=("replicate", "shard"))
for model in (replicated(), sharded(flat), sharded(hybrid)):
    torch.testing.assert_close(train(model, data[rank]), expected)

# Its callbacks call collectives. It compresses, so the replicas can only be compared with each other.
model = replicated()
model.register_comm_hook(
    powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
)
dist.all_gather_object(outputs := [None] * size, train(model, data[rank]).tolist())
assert outputs == [outputs[0]] * size

received, before, after = torch.zeros_like(data[0]), (rank - 1) % size, (rank + 1) % size
batch = [dist.P2POp(dist.isend, data[rank], after), dist.P2POp(dist.irecv, received, before)]
for work in dist.batch_isend_irecv(batch):
    work.wait()
assert torch.equal(received.cpu(), data[before].cpu())

dist.barrier(device_ids=[device.index])
assert list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) == [device.index]
print(f"trained on {dist.get_backend_config()}\n", end="")
dist.destroy_process_group()
