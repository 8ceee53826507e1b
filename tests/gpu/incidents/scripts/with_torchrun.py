import os

import torch
from training import make_model, train

gpu = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
torch.distributed.init_process_group("nccl")
torch.distributed.barrier(device_ids=[gpu])
train(torch.nn.parallel.DistributedDataParallel(make_model().cuda(), device_ids=[gpu]), gpu)
