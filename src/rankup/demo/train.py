"""An ordinary DDP script, which knows nothing of rankup: it learns to tell two spirals apart.

Its one argument names a fault for rank 1 to commit halfway: none, hang, crash or mismatch.
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

STEPS, BATCH = 200, 64


class Spirals(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, fault: str) -> None:
        self.fault = fault
        self.labels = torch.randint(2, (STEPS * BATCH,))
        radius = torch.rand(len(self.labels))
        angle = 6 * radius + torch.pi * self.labels
        self.points = 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        if index == len(self) // 2 and self.fault == "hang":
            time.sleep(3600)
        if index == len(self) // 2 and self.fault == "crash":
            raise ValueError(f"sample {index} is corrupt")
        return self.points[index], self.labels[index]


def train(fault: str) -> None:
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step, (points, labels) in enumerate(DataLoader(Spirals(fault), BATCH)):
        if step == STEPS // 2 and fault == "mismatch":
            dist.barrier()
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if dist.get_rank() == 0 and step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1] if dist.get_rank() == 1 else "none")
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()
