"""Lets a job of several ranks run on however few GPUs there are."""

import os

import torch


def take_gpu():
    """Choose this rank's GPU, before any process group exists, and return it."""
    count = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > count:
        # NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
    torch.cuda.set_device(device)
    return device
