"""Starts a process for each GPU, with the flags of PyTorch's ImageNet example."""

import argparse

import torch
from training import make_model, train


def worker(gpu, gpus, args):
    torch.distributed.init_process_group(
        "nccl", init_method=args.dist_url, world_size=args.world_size * gpus, rank=args.rank * gpus + gpu
    )
    torch.cuda.set_device(gpu)
    train(torch.nn.parallel.DistributedDataParallel(make_model().cuda(), device_ids=[gpu]), gpu)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dist-url")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(worker, (gpus, parser.parse_args()), nprocs=gpus)
