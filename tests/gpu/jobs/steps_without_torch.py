"""Calls NCCL through ctypes in a loop, and blocks for each result. A launcher gives it RANK and WORLD_SIZE.

Files in its directory steer it: `hold-RANK` keeps that rank out of its next step, and `end` ends the job.
With the argument `uncounted`, no variable shows that its loop goes on.
"""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

cuda, nccl = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libnccl.so.2")
INT32, SUM, ANY_DIRECTION, SIZE = 2, 0, 4, ctypes.c_size_t(4)
rank, world, gpu = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def connect(meeting):
    cuda.cudaSetDevice(gpu)
    if rank == 0:
        unique_id = UniqueId()
        assert not nccl.ncclGetUniqueId(ctypes.byref(unique_id))
        meeting.with_suffix(".draft").write_bytes(unique_id)
        meeting.with_suffix(".draft").rename(meeting)
    while not meeting.exists():
        time.sleep(0.02)
    unique_id, communicator = UniqueId.from_buffer_copy(meeting.read_bytes()), ctypes.c_void_p()
    assert not nccl.ncclCommInitRank(ctypes.byref(communicator), world, unique_id, rank)
    return communicator


def all_reduce(number):
    value = ctypes.c_int32(number)
    cuda.cudaMemcpy(on_gpu, ctypes.byref(value), SIZE, ANY_DIRECTION)
    assert not nccl.ncclAllReduce(on_gpu, on_gpu, ctypes.c_size_t(1), INT32, SUM, communicator, None)
    cuda.cudaMemcpy(ctypes.byref(value), on_gpu, SIZE, ANY_DIRECTION)
    return value.value


def load_batch():
    while Path(f"hold-{rank}").exists():
        time.sleep(0.05)


communicator = connect(Path("unique-id"))
cuda.cudaMalloc(ctypes.byref(on_gpu := ctypes.c_void_p()), SIZE)
for step in itertools.repeat(3) if "uncounted" in sys.argv else itertools.count():
    load_batch()
    if all_reduce(Path("end").exists()):
        break
    if step in (3, 60):
        Path(f"step-{step}").touch()
    # As in a real job, nearly every sample of the stack shows one line.
    time.sleep(0.2)
assert not nccl.ncclCommDestroy(communicator)
