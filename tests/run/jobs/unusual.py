"""`unusual.py CASE`: jobs that look like trouble to a watcher. Each is held up until the file `go` exists."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

TRIAL = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
raise RuntimeError("CUDA out of memory")
"""


def hold():
    while not Path("go").exists():
        time.sleep(0.05)


def join(**place):
    global torch, dist
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **place)
    dist.all_reduce(torch.ones(1))
    return dist.get_rank()


def leave():
    dist.barrier()
    time.sleep(0.05)  # Gloo can hang or abort if its thread is still letting go of the last call.
    dist.destroy_process_group()


def closes_descriptors():
    """It then takes every number that was open, as a job with many files may."""
    numbers = [int(name) for name in os.listdir("/proc/self/fd")]
    os.closerange(3, max(numbers) + 1)
    ours, theirs = socket.socketpair()
    for number in set(numbers) - {0, 1, 2, ours.fileno(), theirs.fileno()}:
        os.dup2(ours.fileno(), number)
    hold()
    theirs.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        sys.exit(f"foreign bytes: {theirs.recv(999)}")


def hold_the_interpreter():
    os.mkfifo("pipe")
    ctypes.PyDLL(None).open(b"pipe", os.O_RDONLY)


def resets_signals(handler=signal.SIG_DFL):
    time.sleep(1)  # the monitoring has had an answer by now, unless the machine is slow
    for number in range(signal.SIGRTMIN, signal.SIGRTMAX):
        signal.signal(number, handler)
    hold_the_interpreter()


def handles_signals():
    resets_signals(lambda number, _: sys.exit(f"got signal {number}"))


def keeps_signals():
    time.sleep(1)
    hold_the_interpreter()


def reads_a_trial_s_error():
    trial = subprocess.run([sys.executable, "-c", TRIAL], capture_output=True, text=True)
    assert "out of memory" in trial.stderr


class SlowToUnpickle:
    def __reduce__(self):
        return hold, ()


def unpickles_slowly():
    rank = join()
    dist.gather_object(SlowToUnpickle(), [None, None] if rank == 0 else None)
    leave()


def saves_in_a_thread():
    rank = join()
    group = dist.new_group()
    saver = threading.Thread(target=lambda: (rank or hold(), dist.barrier(group)))
    saver.start()
    if rank:
        saver.join()
    dist.all_reduce(torch.ones(1))
    saver.join()
    leave()


def spawned(rank):
    join(init_method=f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    saver = threading.Thread(target=lambda: (rank or hold(), leave()))
    saver.start()
    if rank:
        saver.join()


def outlives_its_function():
    import torch.multiprocessing

    torch.multiprocessing.start_processes(spawned, nprocs=2, start_method="fork")


def trains_in_a_thread():
    import torch.distributed as dist

    def train():
        import torch

        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 1:
            hold()
        dist.all_reduce(torch.ones(1))

    dist.init_process_group("gloo")
    trainer = threading.Thread(target=train)
    trainer.start()
    while trainer.is_alive():
        time.sleep(0.05)
    dist.barrier()


class Samples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 3 and os.environ["RANK"] == "1":
            hold()
        return float(index)


def loads_in_workers():
    join()
    for sample in torch.utils.data.DataLoader(Samples(), num_workers=2):
        dist.all_reduce(sample)
    leave()


def one_group_stays_busy():
    rank = join()
    group = dist.new_group()

    def beat():
        stop = torch.zeros(1)
        while not stop:
            stop += Path("go").exists()
            dist.all_reduce(stop, group=group)
            time.sleep(0.1)

    beating = threading.Thread(target=beat)
    beating.start()
    if rank == 1:
        hold()
    dist.all_reduce(torch.ones(1))
    beating.join()
    leave()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
