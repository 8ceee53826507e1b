"""Rank 0 waits for a send that never comes, so NCCL's segment for it is never attached."""

import os
import signal

import torch
import torch.distributed as dist
from device import take_gpu

# With one channel there is one such segment.
os.environ.update(NCCL_DEBUG="INFO", NCCL_P2P_DISABLE="1", NCCL_MAX_NCHANNELS="1", NCCL_MAX_P2P_NCHANNELS="1")
# As where cuMem cannot allocate on the host, such as in Docker by default.
os.environ["NCCL_CUMEM_HOST_ENABLE"] = "0"
device = take_gpu()
dist.init_process_group("nccl", device_id=device)
value = torch.ones(4, device=device)
dist.all_reduce(value)
# One write, so that the ranks' lines stay whole.
os.write(1, f"summed {value[0].item()}\n".encode())
if dist.get_rank() == 0:
    dist.batch_isend_irecv([dist.P2POp(dist.irecv, value, 1)])
signal.pause()
