"""Copies between a GPU and host memory, in chunks through pinned buffers.

The copies run on a side stream, behind an event that marks where the caller's stream stood at the call. So
they see all the work queued before the collective, and hold up none queued after it. They have ended before
the operation counts as done, so any stream may use the result. Nothing here needs peer access or IPC, and
any number of ranks can share a GPU.

CUDA's current device belongs to a thread, and begins as 0. Whatever sets it, even to restore it, makes a
context there, which takes some hundreds of MiB from rank 0's GPU. So the backend's own threads adopt an
operation's device before they touch CUDA, and never go back.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Iterator, Sequence

import torch

CHUNK_BYTES = 32 * 1024 * 1024
"""A tensor up to this size is pinned whole. A larger one passes through two buffers of this size in turn."""


class BackendThread(threading.Thread):
    """A thread whose current device is the backend's to choose."""


def adopt(device: torch.device) -> None:
    if isinstance(threading.current_thread(), BackendThread):
        torch.cuda.set_device(device)


def current(device: torch.device) -> torch.cuda.device:
    """A block in which `device` is current."""
    adopt(device)
    return torch.cuda.device(device)


def synchronize(asked: Sequence[int], bound: torch.device | None, used: Collection[torch.device]) -> None:
    """Wait for the current stream of a barrier's GPUs, which are chosen as torch does for NCCL."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    own = [bound] if bound is not None and bound.type == "cuda" else list(used)
    for index in asked or [device.index for device in own] or [torch.cuda.current_device()]:
        # A GPU with no context has no work, and must not get a context for this.
        if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined]
            with current(torch.device("cuda", index)):
                torch.cuda.current_stream(index).synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def _pinned(count: int, dtype: torch.dtype) -> torch.Tensor:
    # Torch caches pinned memory, so this is cheap after the first step.
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


class DeviceCopier:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        with current(device):
            self._stream = _side_stream(device)
            self._called = torch.cuda.current_stream(device).record_event()

    @contextlib.contextmanager
    def ordered(self) -> Iterator[None]:
        """Run the block's GPU work after all that preceded the call, and wait for its end."""
        with current(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(self._called)
            try:
                yield
            finally:
                self._stream.synchronize()

    def host_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes > CHUNK_BYTES:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        with current(self._device):
            return _pinned(tensor.numel(), tensor.dtype).view(tensor.shape)

    def download(self, tensor: torch.Tensor, host: torch.Tensor) -> None:
        with self.ordered():
            if tensor.nbytes <= CHUNK_BYTES:
                host.copy_(tensor, non_blocking=True)
                return
            # While one buffer is being filled, the other is emptied.
            in_flight = []
            for on_device, buffer, on_host in _chunks(tensor.contiguous(), host):
                buffer.copy_(on_device, non_blocking=True)
                in_flight.append((self._stream.record_event(), buffer, on_host))
                if len(in_flight) == 2:
                    _land(*in_flight.pop(0))
            _land(*in_flight.pop())

    def upload(self, host: torch.Tensor, tensor: torch.Tensor) -> None:
        with self.ordered():
            if tensor.nbytes <= CHUNK_BYTES:
                tensor.copy_(host, non_blocking=True)
                return
            dense = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
            in_flight: list[torch.cuda.Event] = []
            for on_device, buffer, on_host in _chunks(dense, host):
                if len(in_flight) == 2:
                    in_flight.pop(0).synchronize()
                buffer.copy_(on_host)
                on_device.copy_(buffer, non_blocking=True)
                in_flight.append(self._stream.record_event())
            if dense is not tensor:
                tensor.copy_(dense)


def _chunks(
    tensor: torch.Tensor, host: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    count = CHUNK_BYTES // tensor.element_size()
    buffers = _pinned(count, tensor.dtype), _pinned(count, tensor.dtype)
    pairs = zip(torch.split(tensor.view(-1), count), torch.split(host.view(-1), count), strict=True)
    for index, (on_device, on_host) in enumerate(pairs):
        yield on_device, buffers[index % 2][: len(on_host)], on_host


def _land(filled: torch.cuda.Event, buffer: torch.Tensor, on_host: torch.Tensor) -> None:
    filled.synchronize()
    on_host.copy_(buffer)
