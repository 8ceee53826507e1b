"""DDP with env://, as written for torchrun."""

import torch
from faults import commit_fault, finish


def train():
    torch.manual_seed(torch.distributed.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        commit_fault(torch.distributed.get_rank(), step)
        optimizer.zero_grad()
        model(torch.randn(4, 4)).square().mean().backward()
        optimizer.step()
    finish(model)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    train()
