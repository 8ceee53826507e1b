"""The rankup backend on CUDA tensors: values, streams, and which GPUs it touches."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from device import take_gpu

from rankup.backend import cuda

sys.path.insert(0, str(Path(__file__).parents[3]))
from tests.backend import reference

SLOW = 300_000_000  # GPU cycles: long enough for a copy that does not wait to get ahead.


def every_collective_matches_the_reference():
    for collective in reference.COLLECTIVES:
        for index, sizes in enumerate([(0, 0), (1, 200), (140_000, 300_000)]):
            collective(reference.Case(f"{collective.__name__}/{index}", sizes, dist.group.WORLD, device))


def copies_wait_for_the_callers_stream_and_a_callback_for_them():
    for count in (16, cuda.CHUNK_BYTES // 4, cuda.CHUNK_BYTES + 1):
        values = torch.arange(float(count)).to(device)
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        tensor = torch.zeros_like(values)
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(SLOW)
            work = dist.all_reduce(tensor.add_(values), async_op=True)
            doubled = work.get_future().then(lambda future: future.value()[0] * 2)
        with torch.cuda.stream(consumer):
            assert torch.equal(doubled.wait().cpu(), values.cpu() * 4)


def a_chunk_waits_for_its_buffer_and_no_more_than_a_chunk_is_pinned():
    values = torch.arange(float(cuda.CHUNK_BYTES + 1))
    tensor, copier = torch.empty(len(values), device=device), cuda.DeviceCopier(device)
    with mock.patch.object(cuda, "_pinned", wraps=cuda._pinned) as pinned:
        host = copier.host_like(tensor)
        for copy, source, target in (copier.upload, values, tensor), (copier.download, tensor, host):
            with torch.cuda.stream(cuda._side_stream(device)):
                torch.cuda._sleep(SLOW)
            copy(source, target)
    assert torch.equal(host, values)
    assert max(call.args[0] for call in pinned.call_args_list) == cuda.CHUNK_BYTES // 4


def sparse_tensors_are_summed():
    tensor = torch.eye(2)[rank].to_sparse().to(device)
    dist.all_reduce(tensor)
    assert tensor.cpu().to_dense().tolist() == [1, 1]


def callbacks_run_on_the_tensors_gpu():
    def current(_):
        return torch.cuda.current_device()

    # Rank 1, whose GPU is not the default, adds its callbacks before the operations can end.
    if rank == 0:
        dist.recv(torch.empty(1), 1)
    works = [dist.all_reduce(torch.ones(1, device=device), async_op=True)]
    works.append((dist.irecv if rank else dist.isend)(torch.ones(1, device=device), 1 - rank))
    futures = [work.get_future().then(current) for work in works]
    if rank == 1:
        dist.send(torch.empty(1), 0)
    assert [future.wait() for future in futures] == [device.index] * 2


def no_other_gpu_has_a_context():
    assert list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) == [device.index]


def a_barrier_waits_for_the_gpu_that_it_is_given():
    other = (device.index + 1) % torch.cuda.device_count()
    bound = dist.new_group(device_id=torch.device("cuda", other))
    calls = [(other, {"device_ids": [other]}), (device.index, {})]
    for index, options in calls + [(other, {"group": bound})] * bool(bound.bound_device_id):
        with torch.cuda.device(index):
            torch.cuda._sleep(SLOW)
        dist.barrier(**options)
        assert torch.cuda.current_stream(index).query(), options


device = take_gpu()
cuda.CHUNK_BYTES = 64 * 1024
dist.init_process_group("rankup")
rank = dist.get_rank()
every_collective_matches_the_reference()
copies_wait_for_the_callers_stream_and_a_callback_for_them()
a_chunk_waits_for_its_buffer_and_no_more_than_a_chunk_is_pinned()
sparse_tensors_are_summed()
callbacks_run_on_the_tensors_gpu()
dist.barrier()
no_other_gpu_has_a_context()
a_barrier_waits_for_the_gpu_that_it_is_given()
dist.destroy_process_group()
print("all is right")
