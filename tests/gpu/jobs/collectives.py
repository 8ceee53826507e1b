"""Checks the values of every collective, and that DDP trains as one process on the CPU does."""

import torch
import torch.distributed as dist
from device import take_gpu

device = take_gpu()
dist.init_process_group("nccl", device_id=device)
rank, world = dist.get_rank(), dist.get_world_size()


def values(of_rank, count, dtype=torch.float32):
    return ((torch.arange(count) * 7 + of_rank * 3) % 5 + 1).to(dtype)


def own(count, dtype=torch.float32):
    return values(rank, count, dtype).to(device)


def everyones(count, dtype=torch.float32):
    return torch.stack([values(each, count, dtype) for each in range(world)])


def expect(tensor, expected):
    torch.testing.assert_close(tensor.cpu(), expected.to(tensor.dtype))


# From a single low-latency line to several rounds of the largest chunks.
for count in (1, 1001, 70_001, 3_000_001):
    tensor = own(count)
    dist.all_reduce(tensor)
    expect(tensor, everyones(count).sum(0))

    tensor = own(count)
    dist.broadcast(tensor, world - 1)
    expect(tensor, values(world - 1, count))

    tensor = own(count)
    dist.reduce(tensor, 0)
    expect(tensor, everyones(count).sum(0) if rank == 0 else values(rank, count))

    parts = [torch.empty(count, device=device) for _ in range(world)]
    dist.all_gather(parts, own(count))
    expect(torch.stack(parts), everyones(count))

    dist.reduce_scatter(tensor, list(own(count * world).chunk(world)))
    expect(tensor, everyones(count * world).sum(0).chunk(world)[rank])

    shift = [
        dist.P2POp(dist.isend, own(count), (rank + 1) % world),
        dist.P2POp(dist.irecv, tensor, (rank - 1) % world),
    ]
    for work in dist.batch_isend_irecv(shift):
        work.wait()
    expect(tensor, values((rank - 1) % world, count))

tensor = torch.empty(100 * world, device=device)
dist.all_to_all_single(tensor, own(100 * world))
expect(tensor, everyones(100 * world).chunk(world, 1)[rank].flatten())

for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
    wide = everyones(999, torch.float64)
    reductions = {"SUM": wide.sum(0), "MAX": wide.amax(0), "MIN": wide.amin(0), "PRODUCT": wide.prod(0)}
    for name, expected in {**reductions, "AVG": wide.mean(0)}.items():
        tensor = own(999, dtype)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
        expect(tensor, expected)

evens = dist.new_group(list(range(0, world, 2)))
if rank % 2 == 0:
    tensor = own(10)
    dist.all_reduce(tensor, group=evens)
    expect(tensor, everyones(10)[::2].sum(0))


def train(on, wrap, samples):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)).to(on)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for inputs in torch.randn(5, world, 4, 8).to(on):
        optimizer.zero_grad()
        wrapped(inputs[samples]).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


expect(train(device, torch.nn.parallel.DistributedDataParallel, rank), train("cpu", lambda model: model, ...))
dist.barrier()
print("all values are right", flush=True)
dist.destroy_process_group()
