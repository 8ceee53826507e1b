import deepspeed
import torch
from faults import commit_fault, finish

# Its optional shared-memory kernel would take a minute to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 8})
torch.manual_seed(engine.global_rank)
for step in range(5):
    commit_fault(engine.global_rank, step)
    engine.backward(engine(torch.randn(4, 4)).square().mean())
    engine.step()
finish(model)
