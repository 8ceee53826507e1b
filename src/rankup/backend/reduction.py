"""The arithmetic of each reduce operation and dtype, over flat bytes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp

from rankup.backend import native
from rankup.backend.transport.exchange import Combine

_Apply = Callable[[memoryview, memoryview, memoryview], None]

# For what the C core does not do. NumPy is the quicker to call, and stays on one thread.
# Torch does the dtypes that NumPy lacks or emulates.
_KERNELS: dict[str, tuple[np.ufunc, Callable[..., torch.Tensor]]] = {
    "sum": (np.add, torch.add),
    "avg": (np.add, torch.add),
    "premul_sum": (np.add, torch.add),
    "product": (np.multiply, torch.mul),
    "min": (np.minimum, torch.minimum),
    "max": (np.maximum, torch.maximum),
    "band": (np.bitwise_and, torch.bitwise_and),
    "bor": (np.bitwise_or, torch.bitwise_or),
    "bxor": (np.bitwise_xor, torch.bitwise_xor),
}
_NAMES = {kind.value: name.lower() for name, kind in ReduceOp.RedOpType.__members__.items()}
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "float32", "float64", "complex64", "complex128", *_INTEGERS)
}


@dataclass(frozen=True)
class Reduction:
    """Each rank's data is multiplied by `factor`, combined, and the result divided by `divisor`."""

    name: str
    dtype: torch.dtype
    combine: Combine
    factor: float | torch.Tensor | None = None
    divisor: int = 1

    def scaled(self, data: memoryview) -> memoryview:
        """This rank's contribution: `data` itself, or a multiplied copy."""
        if self.factor is None or not data:
            return data
        copy = memoryview(bytearray(data))
        values = torch.frombuffer(copy, dtype=self.dtype)
        values.copy_(_widened(values) * self.factor)
        return copy

    def finish(self, data: memoryview) -> None:
        if self.divisor == 1 or not data:
            return
        if self.dtype.is_floating_point or self.dtype.is_complex:
            torch.frombuffer(data, dtype=self.dtype).div_(self.divisor)
            return
        # Integers round towards zero, as in NCCL. The divisor need not fit a narrow dtype.
        values = np.frombuffer(data, _NUMPY_DTYPES[self.dtype])
        wide = values.astype(np.int64 if self.dtype.is_signed else np.uint64)
        divisor = wide.dtype.type(self.divisor)
        values[:] = (wide - np.fmod(wide, divisor)) // divisor


def reduction_of(op: Any, dtype: torch.dtype, ranks: int) -> Reduction:
    """`op` is a `ReduceOp`, or one of its constants."""
    reduction = _reduction(int(getattr(op, "op", op)), dtype, ranks)
    if reduction.name != "premul_sum":
        return reduction
    factor = op.__getstate__()[1]
    factor = factor.detach().cpu().reshape(()) if isinstance(factor, torch.Tensor) else factor
    return Reduction(reduction.name, dtype, reduction.combine, factor)


@functools.cache
def _reduction(code: int, dtype: torch.dtype, ranks: int) -> Reduction:
    name = _NAMES.get(code, str(code))
    if not _is_defined(name, dtype):
        raise ValueError(f"Cannot use ReduceOp.{name.upper()} with {dtype}")
    in_numpy, in_torch = _KERNELS[name]
    apply = (
        _with_numpy(in_numpy, _NUMPY_DTYPES[dtype])
        if dtype in _NUMPY_DTYPES
        else _with_torch(in_torch, dtype)
    )
    combine = Combine(apply, native.KERNELS.get(_kernel_name(name, dtype)))
    if name != "avg":
        return Reduction(name, dtype, combine)
    if dtype == torch.float16 or (dtype.is_floating_point and dtype.itemsize == 1):
        # The sum could overflow so narrow a range where the mean does not.
        return Reduction(name, dtype, combine, factor=1 / ranks)
    return Reduction(name, dtype, combine, divisor=ranks)


def _kernel_name(name: str, dtype: torch.dtype) -> tuple[str, str]:
    if dtype == torch.bool:
        name = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}.get(name, name)
    if name in ("band", "bor", "bxor"):
        return name, "uint8"
    return "sum" if name in ("avg", "premul_sum") else name, str(dtype).removeprefix("torch.")


def _is_defined(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_complex:
        return name in ("sum", "avg", "premul_sum", "product")
    if dtype.is_floating_point:
        return name in ("sum", "avg", "premul_sum", "product", "min", "max")
    undefined = ("premul_sum", "avg") if dtype == torch.bool else ("premul_sum",)
    return dtype in _NUMPY_DTYPES and name in _KERNELS and name not in undefined


def _with_numpy(kernel: np.ufunc, dtype: np.dtype[Any]) -> _Apply:
    def combine(left: memoryview, right: memoryview, out: memoryview) -> None:
        kernel(np.frombuffer(left, dtype), np.frombuffer(right, dtype), np.frombuffer(out, dtype))

    return combine


def _with_torch(kernel: Callable[..., torch.Tensor], dtype: torch.dtype) -> _Apply:
    def combine(left: memoryview, right: memoryview, out: memoryview) -> None:
        first, second, result = (torch.frombuffer(data, dtype=dtype) for data in (left, right, out))
        if dtype.itemsize == 1:
            result.copy_(kernel(_widened(first), _widened(second)))
        else:
            kernel(first, second, out=result)

    return combine


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Torch has no arithmetic on 8-bit floats."""
    return values.float() if values.dtype.itemsize == 1 else values


BITWISE_OR, BITWISE_XOR = (reduction_of(op, torch.uint8, 1).combine for op in (ReduceOp.BOR, ReduceOp.BXOR))
