"""Checks the values of every collective, on any release of NCCL. It takes a second, as it needs no torch.

Arguments: a file for NCCL's unique id, the rank, the number of ranks, and the GPU.
"""

import array
import ctypes
import sys
import time
from pathlib import Path

cuda, nccl = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libnccl.so.2")
nccl.ncclGetErrorString.restype = ctypes.c_char_p
INT32, SUM, MAX, AVERAGE, ANY_DIRECTION = 2, 0, 2, 4, 4
PERIOD = 7  # of the values
meeting, (rank, world, gpu) = Path(sys.argv[1]), map(int, sys.argv[2:])


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status):
    if status:
        sys.exit(f"NCCL failed: {nccl.ncclGetErrorString(status).decode()}")


def connect():
    cuda.cudaSetDevice(gpu)
    if rank == 0:
        check(nccl.ncclGetUniqueId(ctypes.byref(unique_id := UniqueId())))
        meeting.with_suffix(".draft").write_bytes(unique_id)
        meeting.with_suffix(".draft").rename(meeting)
    while not meeting.exists():
        time.sleep(0.02)
    unique_id, communicator = UniqueId.from_buffer_copy(meeting.read_bytes()), ctypes.c_void_p()
    check(nccl.ncclCommInitRank(ctypes.byref(communicator), world, unique_id, rank))
    return communicator


def values(count, ranks, combine=sum):
    """Those of `ranks`, combined. They differ by rank and by place, and some are negative."""
    period = [combine([place * (each + 1) - 5 for each in ranks]) for place in range(PERIOD)]
    return (array.array("i", period) * (count // PERIOD + 1))[:count].tobytes()


def on_gpu(data):
    cuda.cudaMalloc(ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(len(data)))
    cuda.cudaMemcpy(address, data, ctypes.c_size_t(len(data)), ANY_DIRECTION)
    return address


def expect(name, address, expected):
    while cuda.cudaStreamQuery(None):
        check(nccl.ncclCommGetAsyncError(communicator, ctypes.byref(error := ctypes.c_int())) or error.value)
        time.sleep(0.005)
    found = ctypes.create_string_buffer(len(expected))
    cuda.cudaMemcpy(found, address, ctypes.c_size_t(len(expected)), ANY_DIRECTION)
    assert found.raw == expected, f"{name} of {len(expected)} bytes is wrong"


def call(name, *arguments):
    check(getattr(nccl, name)(*arguments, communicator, None))


def collectives(count):
    everyone, size = range(world), ctypes.c_size_t(count)
    own, output = on_gpu(values(count, [rank])), on_gpu(bytes(4 * count * world))
    for op, combine in {SUM: sum, MAX: max, AVERAGE: lambda each: int(sum(each) / world)}.items():
        call("ncclAllReduce", own, output, size, INT32, op)
        expect(f"all-reduce {op}", output, values(count, everyone, combine))

    call("ncclReduce", own, output, size, INT32, SUM, 0)
    expect("reduce", output, values(count, everyone) if rank == 0 else b"")

    call("ncclAllGather", own, output, size, INT32)
    expect("all-gather", output, b"".join(values(count, [each]) for each in everyone))

    call("ncclReduceScatter", on_gpu(values(count * world, [rank])), output, size, INT32, SUM)
    expect("reduce-scatter", output, values(count * world, everyone)[4 * count * rank :][: 4 * count])

    places = [ctypes.c_void_p(output.value + 4 * count * each) for each in everyone]
    check(nccl.ncclGroupStart())
    for root in everyone:
        call("ncclBroadcast", own, places[-1 - root], size, INT32, root)
    check(nccl.ncclGroupEnd())
    expect("broadcast", output, b"".join(values(count, [each]) for each in reversed(everyone)))

    check(nccl.ncclGroupStart())
    for peer in everyone:
        call("ncclSend", own, size, INT32, peer)
        call("ncclRecv", places[peer], size, INT32, peer)
    check(nccl.ncclGroupEnd())
    expect("send and receive", output, b"".join(values(count, [each]) for each in everyone))


communicator = connect()
# From a single low-latency line to many chunks.
for count in (1, 20_001, 1_000_001):
    collectives(count)
check(nccl.ncclCommDestroy(communicator))
print("all values are right")
