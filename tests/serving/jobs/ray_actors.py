"""Reinforcement learning on plain actors: a trainer and an engine, each with a world. It waits for `go`."""

import os
import socket
import time

import ray
import torch
import torch.distributed as dist


class Worker:
    def address(self):
        with socket.create_server(("", 0)) as listener:
            return f"tcp://{ray.util.get_node_ip_address()}:{listener.getsockname()[1]}"

    def join(self, address, rank):
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)


@ray.remote(num_cpus=0, max_concurrency=2)
class Trainer(Worker):
    def update(self):
        self.optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
        dist.barrier()


@ray.remote(num_cpus=0)
class Engine(Worker):
    async def generate(self, hangs):
        if hangs and dist.get_rank() == 0:
            time.sleep(9999)
        dist.all_reduce(torch.ones(1))


def start(kind):
    actors = [kind.remote(), kind.remote()]
    address = ray.get(actors[0].address.remote())
    ray.get([actor.join.remote(address, rank) for rank, actor in enumerate(actors)])
    return actors, address.rpartition(":")[2]


ray.init()
(trainers, _), (engines, port) = start(Trainer), start(Engine)
ray.get([each.generate.remote(False) for each in engines] + [each.update.remote() for each in trainers])
print(f"the engine's port is {port}", flush=True)
while not os.path.exists("go"):
    time.sleep(0.1)
ray.get([each.generate.remote(True) for each in engines])
