"""server.py WAIT: a parent with two workers, which takes a request for each file `requests/NAME`.

WAIT is `queues`, where each worker waits at its own, or `broadcast`, where rank 1 waits to hear from rank 0.
A request's name says what rank 1 does in it. `server.py WAIT trainer` also starts a world that trains.
"""

import multiprocessing
import os
import queue
import signal
import socket
import sys
import time
from pathlib import Path


def forward(name, rank):
    if name == "hang-all" or (rank == 1 and name == "hang"):
        time.sleep(9999)
    if rank == 1 and name == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1 and name == "raise":
        raise ValueError("bad sampling parameter")


def join(rank, port):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    return dist


def serve(rank, port, inbox, outbox):
    import torch

    dist = join(rank, port)
    while True:
        request = [inbox.get() if rank == 0 or sys.argv[1] == "queues" else None]
        if sys.argv[1] == "broadcast":
            if request == ["slow"]:
                time.sleep(1)
            dist.broadcast_object_list(request)
        if request == ["stop"]:
            return dist.destroy_process_group()
        forward(request[0], rank)
        dist.all_reduce(torch.ones(4))
        if rank == 0:
            outbox.put(request[0])


def next_batch(rank):
    while rank == 0 and Path("hold-trainer").exists():
        time.sleep(9999)


def learn(rank, port):
    import torch

    dist = join(rank, port)
    while True:
        next_batch(rank)
        dist.all_reduce(torch.ones(4))
        time.sleep(0.05)


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def main():
    context, ports = multiprocessing.get_context("spawn"), free_ports()
    inboxes, outbox = [context.Queue(), context.Queue()], context.Queue()
    work = [(serve, (rank, ports[0], inboxes[rank], outbox)) for rank in range(2)]
    work += [(learn, (rank, ports[1])) for rank in range(2) if "trainer" in sys.argv]
    workers = [context.Process(target=target, args=args, daemon=True) for target, args in work]
    for each in workers:
        each.start()
    print(f"serving at {ports[0]}, training at {ports[1]}", flush=True)
    while all(each.is_alive() for each in workers):
        for request in Path("requests").iterdir():
            request.unlink()
            for inbox in inboxes[: 2 if sys.argv[1] == "queues" else 1]:
                inbox.put(request.name)
            if request.name == "stop":
                return [each.join() for each in workers[:2]]
        # Output is no sign of life.
        print("GET /health", flush=True)
        try:
            print("answered", outbox.get(timeout=0.2), flush=True)
        except queue.Empty:
            continue
    sys.exit("a worker has died")


if __name__ == "__main__":
    main()
