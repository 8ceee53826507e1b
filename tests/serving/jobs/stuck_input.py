"""A job whose rank 0 reads the batches from a queue, and hands them out. The queue runs dry."""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), 0.1)
batches = queue.Queue()
batches.put(1)
while True:
    dist.broadcast_object_list([batches.get() if dist.get_rank() == 0 else None])
