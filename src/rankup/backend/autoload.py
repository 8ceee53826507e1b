"""Runs at every `import torch`, through the `torch.backends` entry point."""


def register() -> None:
    """Make the name "rankup" known to torch.distributed."""
