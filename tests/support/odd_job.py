"""`odd_job.py SEED`: a healthy job whose habits look like trouble. It trains until `enough` appears.

Unless torchrun has started it, it is rank NODE_RANK of NNODES.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist

signal.signal(signal.SIGUSR1, lambda *_: None)
os.environ.setdefault("RANK", os.environ.get("NODE_RANK", "0"))
os.environ.setdefault("WORLD_SIZE", os.environ.get("NNODES", "1"))
dist.init_process_group("gloo")
random, rank, side = Random(int(sys.argv[1])), dist.get_rank(), dist.new_group()


def works_alone(who, seconds):
    if rank == who:
        time.sleep(seconds)


def holds_the_interpreter(who, seconds):
    if rank == who:
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def saves_in_a_thread(who, seconds):
    saving = threading.Thread(target=lambda: (works_alone(who, seconds), dist.barrier(group=side)))
    saving.start()
    if rank != who:
        saving.join()
    dist.all_reduce(torch.ones(1))
    saving.join()


def sends_late(who, seconds):
    works_alone(who, seconds)
    (dist.send if rank == who else dist.recv)(torch.ones(1), 1 - rank)


def runs_a_helper_that_fails(who, _):
    if rank == who:
        helper = subprocess.run([sys.executable, "-c", "raise MemoryError"], capture_output=True, text=True)
        assert "MemoryError" in helper.stderr


def forks_a_child_that_is_killed(who, _):
    if rank == who:
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)


def floods_its_output(who, _):
    if rank == who:
        print("RuntimeError: NCCL error: unhandled system error\n" * 20_000, end="", flush=True)


HABITS = [
    works_alone,
    holds_the_interpreter,
    saves_in_a_thread,
    sends_late,
    runs_a_helper_that_fails,
    forks_a_child_that_is_killed,
    floods_its_output,
]
print(f"training as process {os.getpid()}", flush=True)
for habit in random.sample(HABITS, 2):
    habit(random.randrange(2), random.uniform(0, 3.5))
    dist.all_reduce(torch.ones(1))
while True:
    dist.all_reduce(enough := torch.tensor([int(Path("enough").exists())]))
    if enough:
        break
    time.sleep(0.05)  # stands for the step's work
print("finished", flush=True)
dist.barrier()
time.sleep(0.2)  # Gloo can hang or abort if its thread is still letting go of the last call.
dist.destroy_process_group()
