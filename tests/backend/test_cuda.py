"""CUDA tensors. The first tests need one GPU; the last runs the chunking on a fake stream."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from rankup.backend import cuda
from tests.backend import reference

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def use_a_gpu_and_small_chunks():
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    cuda.CHUNK_BYTES = 256 * 1024


@pytest.mark.gpu
@needs_gpu
def test_every_collective_matches_the_reference(make_ranks):
    ranks = make_ranks(3).join()
    ranks.run(use_a_gpu_and_small_chunks)
    for collective in reference.COLLECTIVES:
        assert all(ranks.run(reference.check, collective, 3, "cuda", "cuda"))


def sum_behind_slow_work_on_another_stream():
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        tensor = torch.zeros(1_000_000, device="cuda")
        torch.cuda._sleep(200_000_000)
        work = dist.all_reduce(tensor.add_(1), async_op=True)
        doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    with torch.cuda.stream(consumer):
        return doubled.wait().unique().item()


def gradients_of_ddp():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 1, sparse=True), torch.nn.Linear(1, 1)).cuda()
    torch.nn.init.ones_(model[1].weight)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    replica(torch.tensor([dist.get_rank()], device="cuda")).sum().backward()
    return model[0].weight.grad.to_dense().flatten().tolist(), model[1].bias.grad.item()


@pytest.mark.gpu
@needs_gpu
def test_streams_are_respected_and_ddp_trains(make_ranks):
    ranks = make_ranks(2).join()
    ranks.run(use_a_gpu_and_small_chunks)
    assert ranks.run(sum_behind_slow_work_on_another_stream) == [4, 4]
    assert ranks.run(gradients_of_ddp) == [([0.5, 0.5], 1)] * 2


class LazyStream(TorchFunctionMode):
    """Does its queued work as late as CUDA may: only when somebody waits for it."""

    def __init__(self):
        super().__init__()
        self.queue, self._done = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("non_blocking"):
            self.queue.append(lambda: function(*args))
            return args[0]
        return function(*args, **(kwargs or {}))

    def record_event(self):
        return LazyEvent(self, len(self.queue))

    def wait_event(self, event):
        self.queue.append(event.synchronize)

    def synchronize(self, until=None):
        while self._done < (len(self.queue) if until is None else until):
            self._done += 1
            self.queue[self._done - 1]()


class LazyEvent:
    def __init__(self, stream, position):
        self.synchronize = lambda: stream.synchronize(position)


@pytest.mark.parametrize("count", [0, 16, 17, 100])
def test_chunks_wait_for_earlier_work_and_for_their_buffers(monkeypatch, count):
    callers, side = LazyStream(), LazyStream()
    pinned = []
    monkeypatch.setattr(cuda, "CHUNK_BYTES", 64)
    monkeypatch.setattr(cuda, "_side_stream", lambda device: side)
    monkeypatch.setattr(
        cuda, "_pinned", lambda size, dtype: pinned.append(size) or torch.empty(size, dtype=dtype)
    )
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: callers)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: stream)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    values, on_device = torch.arange(float(count)), torch.zeros(count)
    callers.queue.append(lambda: on_device.copy_(values))

    copier = cuda.DeviceCopier(on_device.device)
    host = copier.host_like(on_device)
    copier.download(on_device, host)
    assert torch.equal(host, values)
    copier.upload(host.neg_(), on_device)
    assert torch.equal(on_device, -values)
    assert max(pinned) <= 16
