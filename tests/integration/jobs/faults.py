"""Shared by the jobs here: the fault named by FAULT, and a line that says how a rank ended."""

import os
import sys
import time


def commit_fault(rank, step):
    if (rank, step) == (1, 2) and os.environ.get("FAULT") == "raise":
        raise ValueError("bad batch")
    if (rank, step) == (1, 2) and os.environ.get("FAULT") == "sleep":
        print("rank 1 sleeps", flush=True)
        time.sleep(3600)


def say_trained(backend, weights):
    sys.stdout.write(f"trained on {backend} to {weights:.5f}\n")
    sys.stdout.flush()


def finish(model):
    import torch.distributed as dist

    assert dist.get_world_size() == 2
    say_trained(dist.get_backend(), sum(parameter.sum().item() for parameter in model.parameters()))
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()
