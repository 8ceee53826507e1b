"""A small model whose result shows whether the ranks' gradients were summed rightly."""

import torch
import torch.distributed as dist

STEPS = 5


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).cpu()


def make_samples(steps):
    return torch.randn(steps, dist.get_world_size(), 8, 64, generator=torch.Generator().manual_seed(1))


def train(model, device):
    samples = make_samples(STEPS)
    finish(fit(model, samples[:, dist.get_rank()].to(device)), samples)


def finish(weights, samples):
    """Each rank has its own samples, and must end with the weights of one process that had them all."""
    rank = dist.get_rank()
    torch.testing.assert_close(weights, fit(make_model(), samples))
    print(f"rank {rank} has the right sums on {dist.get_backend()}\n", end="", flush=True)
    dist.destroy_process_group()
