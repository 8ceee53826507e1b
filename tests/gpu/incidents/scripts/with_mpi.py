"""Calls NCCL directly, as ChainerMN does through CuPy. MPI carries NCCL's unique id."""

import ctypes

from mpi4py import MPI

cuda, nccl = ctypes.CDLL("libcudart.so.12"), ctypes.CDLL("libnccl.so.2")
nccl.ncclGetErrorString.restype = ctypes.c_char_p
INT32, SUM, ANY_DIRECTION = 2, 0, 4


class NcclError(RuntimeError):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status):
    if status:
        raise NcclError(nccl.ncclGetErrorString(status).decode())


def init_nccl(world):
    cuda.cudaSetDevice(world.Split_type(MPI.COMM_TYPE_SHARED).rank)
    unique_id, communicator = UniqueId(), ctypes.c_void_p()
    if world.rank == 0:
        check(nccl.ncclGetUniqueId(ctypes.byref(unique_id)))
    world.Bcast(unique_id.bytes)
    check(nccl.ncclCommInitRank(ctypes.byref(communicator), world.size, unique_id, world.rank))
    return communicator


def all_reduce(number, communicator):
    value, on_gpu, size = ctypes.c_int32(number), ctypes.c_void_p(), ctypes.c_size_t(4)
    cuda.cudaMalloc(ctypes.byref(on_gpu), size)
    cuda.cudaMemcpy(on_gpu, ctypes.byref(value), size, ANY_DIRECTION)
    check(nccl.ncclAllReduce(on_gpu, on_gpu, ctypes.c_size_t(1), INT32, SUM, communicator, None))
    cuda.cudaMemcpy(ctypes.byref(value), on_gpu, size, ANY_DIRECTION)
    return value.value


world = MPI.COMM_WORLD
communicator = init_nccl(world)
print(f"rank {world.rank} is summing\n", end="", flush=True)
assert all_reduce(world.rank + 1, communicator) == world.size * (world.size + 1) // 2
print(f"rank {world.rank} has the right sums on nccl\n", end="", flush=True)
check(nccl.ncclCommDestroy(communicator))
