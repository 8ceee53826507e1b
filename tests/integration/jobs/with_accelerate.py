import torch
from accelerate import Accelerator
from faults import commit_fault, finish

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for step, batch in enumerate(loader):
    commit_fault(accelerator.process_index, step)
    optimizer.zero_grad()
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
finish(model)
