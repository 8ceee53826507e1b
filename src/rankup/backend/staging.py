"""Gives the algorithms a tensor's elements as flat host memory, and puts the results back.

A contiguous CPU tensor is used where it lies. Any other is copied.
"""

from __future__ import annotations

import ctypes
import itertools
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensor

from rankup.backend.cuda import DeviceCopier
from rankup.backend.native import core

# Not `Tensor.numpy()`: that makes the storage unresizable for good, and FSDP frees memory by resizing it.
_Anywhere = ctypes.c_ubyte * (1 << 48)
_FREED = "rankup cannot communicate a tensor whose storage was freed"

_PLAIN = (torch.Tensor, torch.nn.Parameter)
DTYPE_CODES = {
    each: zlib.crc32(str(each).encode()) for each in vars(torch).values() if type(each) is torch.dtype
}
"""The same in every release of torch."""

if core:
    core.know_tensors(
        _PLAIN,
        {each: (code, each.itemsize, each.is_complex) for each, code in DTYPE_CODES.items()},
        getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor. It keeps the tensor alive."""
    size, address = tensor.nbytes, tensor.data_ptr()
    if not size:
        return memoryview(bytearray())
    if not address:
        raise ValueError(_FREED)
    memory = _Anywhere.from_address(address)
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[:size]


def any_overlap(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any two, if used where they lie, have bytes in common."""
    spans = sorted((t.data_ptr(), t.nbytes) for t in tensors if t.nbytes)
    return any(start + size > following for (start, size), (following, _) in itertools.pairwise(spans))


def overlap(outputs: Iterable[torch.Tensor], inputs: Iterable[torch.Tensor]) -> bool:
    """Whether an output and an input, if used where they lie, have bytes in common."""
    spans = [
        (t.data_ptr(), t.nbytes, side) for side, tensors in enumerate((outputs, inputs)) for t in tensors
    ]
    reach = [0, 0]
    for start, size, side in sorted(spans):
        if size and start < reach[1 - side]:
            return True
        reach[side] = max(reach[side], start + size)
    return False


class Staging:
    """The tensors of one operation. Make it in the caller's thread, which knows the current stream."""

    __slots__ = ("_results", "_views", "devices", "has_data")

    def __init__(self, tensors: Iterable[torch.Tensor], sparse: bool = False) -> None:
        self.devices: dict[torch.device, DeviceCopier] = {}
        self._results: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._views: dict[int, memoryview] = {}
        self.has_data = True  # Meta and fake tensors have none, and a call on them does nothing.
        for tensor in tensors:
            if (
                type(tensor) in _PLAIN
                and tensor.is_cpu
                and tensor.layout is torch.strided
                and tensor.data_ptr()
            ):
                continue
            if tensor.is_meta or isinstance(tensor, FakeTensor):
                self.has_data = False
                continue
            if tensor.layout is not torch.strided and not sparse:
                raise ValueError("rankup supports sparse tensors only in the COO layout, in all_reduce")
            if not tensor.is_cpu and tensor.device not in self.devices:
                if not tensor.is_cuda:
                    raise ValueError(f"rankup supports CPU and CUDA tensors, not {tensor.device}")
                self.devices[tensor.device] = DeviceCopier(tensor.device)
            if not sparse and not tensor.data_ptr() and type(tensor) in _PLAIN and tensor.numel():
                raise ValueError(_FREED)

    def stage(self, read: Sequence[torch.Tensor], written: Sequence[torch.Tensor]) -> None:
        """In the operation's turn, since an earlier one may write to these tensors."""
        reads, writes = set(map(id, read)), set(map(id, written))
        for tensor in (*read, *written):
            if (key := id(tensor)) not in self._views:
                flat = tensor if is_flat(tensor) else self.copy(tensor, key in reads, key in writes)
                self._views[key] = bytes_of(flat)

    def __getitem__(self, tensor: torch.Tensor) -> memoryview:
        return self._views[id(tensor)]

    def finish(self) -> None:
        """Copy the results into the tensors that could not be used where they lie."""
        for tensor, host in self._results:
            # Inference mode may write to every kind of tensor, and keeps the copy out of autograd.
            with torch.inference_mode():
                target = tensor.data
                if 0 in target.stride():
                    # Along an expanded dimension, all elements are one.
                    first = tuple(slice(None if stride else 1) for stride in target.stride())
                    target, host = target[first], host[first].contiguous()
                if copier := self.devices.get(tensor.device):
                    copier.upload(host, target)
                else:
                    target.copy_(host)

    def copy(self, tensor: torch.Tensor, read: bool, write: bool) -> torch.Tensor:
        copier = self.devices.get(tensor.device)
        with torch.inference_mode():
            host = (
                copier.host_like(tensor)
                if copier
                else torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            )
            if read and copier:
                copier.download(tensor, host)
            elif read:
                host.copy_(tensor)
        if write:
            self._results.append((tensor, host))
        return host


def is_flat(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )
