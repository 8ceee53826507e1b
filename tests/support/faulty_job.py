"""For tests and benchmarks: `faulty_job.py FAULT [RANK] [STEPS]` commits FAULT at step 5."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

fault = sys.argv[1]
culprit = int(sys.argv[2]) if len(sys.argv) > 2 else 1
steps = int(sys.argv[3]) if len(sys.argv) > 3 else 10


def now(kind, step):
    """Whether to commit a fault of this kind here. A restarted job runs clean."""
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if (fault, step, dist.get_rank()) != (kind, 5, culprit) or restarted:
        return False
    print(f"fault at {time.time()}", flush=True)
    return True


def wait_for_go(name="go"):
    while not Path(name).exists():
        time.sleep(0.05)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return steps

    def __getitem__(self, step):
        if now("sleep", step):
            wait_for_go()
        if fault == "slow" and step in (3, 5) and dist.get_rank() == culprit:
            print(f"slow at {step}", flush=True)
            wait_for_go(f"go{step}")
        return torch.ones(4)


def misbehave(step):
    if now("raise", step):
        raise ValueError(f"bad sample {os.environ.get('HUB_TOKEN', '')}".strip())
    if now("kill", step):
        os.kill(os.getpid(), signal.SIGKILL)
    if now("stop", step):
        os.kill(os.getpid(), signal.SIGSTOP)
    if now("segfault", step):
        ctypes.string_at(0)
    if now("exit", step):
        sys.exit(3)
    if now("quit", step):
        sys.exit(0)
    if now("hold", step):
        ctypes.PyDLL(None).sleep(3600)
    if now("barrier", step):
        dist.barrier()
    if fault == "size":
        dist.all_reduce(torch.ones(4000 if now("size", step) else 4))


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ.get("JOB_TIMEOUT", 1800))))
    weights = torch.zeros(4)
    for step, sample in enumerate(torch.utils.data.DataLoader(Samples(), batch_size=None)):
        misbehave(step)
        dist.all_reduce(sample)
        weights += sample
        if step == 5:
            print(f"rank {dist.get_rank()} is training", flush=True)
    print(f"rank {dist.get_rank()} on {dist.get_backend()} ends at {weights[0]:.0f}", flush=True)
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()


main()
