"""Trains the same models on rankup and on Gloo, and writes the losses. It must not import rankup."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel


def build(sparse=False):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(50, 300, sparse=sparse), nn.Linear(300, 301), nn.ReLU(), nn.Linear(301, 1)
    )


def sharded(mesh):
    model = build()
    for module in (model[1], model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)
    tokens = torch.randint(50, (16,), generator=torch.Generator().manual_seed(dist.get_rank()))
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        loss = (model(tokens).squeeze() - tokens / 50).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


dist.init_process_group("rankup")
results = {}
for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
    models = {
        "ddp": DistributedDataParallel(build(), process_group=group, bucket_cap_mb=0.1),
        "sparse": DistributedDataParallel(build(sparse=True), process_group=group),
    }
    if hasattr(fsdp, "fully_shard"):
        models["fsdp2"] = sharded(DeviceMesh.from_group(group, "cpu"))
    results[dist.get_backend(group)] = {name: train(model) for name, model in models.items()}
if hasattr(fsdp, "fully_shard"):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard"))
    results["rankup"]["hybrid"] = train(sharded(mesh))
Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.barrier()
