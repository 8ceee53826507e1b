"""An ordinary DDP script on Gloo, which knows nothing of rankup."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
inputs, losses = torch.randn(32, 64), []
for _ in range(10):
    model.zero_grad()
    loss = (model(inputs) - inputs).square().mean()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad
    losses.append(loss.item())

everyone = dist.new_group(backend="gloo")
weights = [torch.empty(64, 64) for _ in range(dist.get_world_size())]
dist.all_gather(weights, model.module.weight.detach(), group=everyone)
assert all(each.equal(weights[0]) for each in weights), "the replicas drifted apart"
assert losses[-1] < losses[0], "the loss did not fall"
print(f"trained on {dist.get_backend()} and {dist.get_backend(everyone)}", flush=True)
dist.barrier()
# A race in torch: Gloo aborts the process if its thread is still letting go of the last call at exit.
time.sleep(0.05)
dist.destroy_process_group()
