"""Takes the flags of PyTorch's ImageNet example, and spawns two ranks over all its nodes."""

import argparse

import torch
from plain import train


def worker(local_rank, args):
    rank = args.rank * (2 // args.world_size) + local_rank
    torch.distributed.init_process_group("gloo", init_method=args.dist_url, world_size=2, rank=rank)
    train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dist-url")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    args = parser.parse_args()
    torch.multiprocessing.spawn(worker, (args,), nprocs=2 // args.world_size)
