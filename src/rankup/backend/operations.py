"""Each collective over tensors: check the arguments now, and say what to run when its turn comes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rankup.backend.algorithms import opening, rooted
from rankup.backend.algorithms.all_gather import all_gather as gather_bytes
from rankup.backend.algorithms.all_reduce import all_reduce as reduce_bytes
from rankup.backend.algorithms.all_to_all import all_to_all as transpose_bytes
from rankup.backend.algorithms.all_to_all import hash_sizes
from rankup.backend.algorithms.context import GroupContext, cut
from rankup.backend.algorithms.reduce_scatter import reduce_scatter as scatter_sums
from rankup.backend.calls import CallSignature, signature_of
from rankup.backend.reduction import Reduction, reduction_of
from rankup.backend.staging import Staging, any_overlap, overlap

# Below this mean size, coalesced tensors are worth copying into one buffer.
_MOST_TO_PACK = 256 * 1024


class Operation(NamedTuple):
    """`run` is compiled, unless it calls `needs_python`. So the call and buffers must decide it all."""

    call: CallSignature
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    run: Callable[[GroupContext, Staging], str]
    finish: Callable[[Staging], None] | None = None
    # Whether this rank reads its inputs, and writes its outputs.
    reads: bool = True
    writes: bool = True
    sparse: bool = False

    def tensors(self) -> Sequence[Tensor]:
        return self.inputs if self.inputs is self.outputs else (*self.inputs, *self.outputs)


class Parts:
    """One part for each rank: a list of tensors, or consecutive ranges of a single one."""

    def __init__(self, tensors: Tensor | Sequence[Tensor], ranks: int, splits: Sequence[int] = ()) -> None:
        if isinstance(tensors, Tensor):
            self.tensors = [tensors]
            self.counts = _split_counts(tensors, ranks, splits)
        else:
            self.tensors = list(tensors)
            self.counts = [tensor.numel() for tensor in tensors]
            if len(self.counts) != ranks:
                raise ValueError(f"expected {ranks} tensors, one per rank, not {len(self.counts)}")
        self.dtype = self.tensors[0].dtype
        if any(tensor.dtype != self.dtype for tensor in self.tensors):
            raise ValueError("the tensors of a list must have one dtype")

    def require(self, tensor: Tensor, ranks: Sequence[int]) -> None:
        """Check that `tensor` is like the parts of these `ranks`."""
        for rank in ranks:
            if (tensor.numel(), tensor.dtype) != (self.counts[rank], self.dtype):
                raise ValueError(
                    f"the part for rank {rank} has {self.counts[rank]} elements of {self.dtype}, "
                    f"but this rank's tensor has {tensor.numel()} of {tensor.dtype}"
                )

    def signature(self) -> tuple[tuple[int, Any], ...]:
        even = min(self.counts) == max(self.counts)
        return tuple((count, self.dtype) for count in (self.counts[:1] if even else self.counts))

    def views(self, staging: Staging) -> list[memoryview]:
        if len(self.tensors) > 1:
            return [staging[tensor] for tensor in self.tensors]
        return cut(staging[self.tensors[0]], [count * self.dtype.itemsize for count in self.counts])


def _split_counts(tensor: Tensor, ranks: int, splits: Sequence[int]) -> list[int]:
    if not splits:
        if tensor.numel() % ranks:
            raise ValueError(f"a tensor of {tensor.numel()} elements does not divide among {ranks} ranks")
        return [tensor.numel() // ranks] * ranks
    if len(splits) != ranks or min(splits) < 0 or not tensor.dim() or sum(splits) != len(tensor):
        shape = list(tensor.shape)
        raise ValueError(f"split sizes {splits} do not divide dimension 0 of {shape} among {ranks} ranks")
    return [int(rows) * math.prod(tensor.shape[1:]) for rows in splits]


def barrier() -> Operation:
    def run(context: GroupContext, staging: Staging) -> str:
        opening.agree(context)
        return opening.name(context)

    return Operation(signature_of("barrier"), (), (), run)


def all_reduce(tensor: Tensor, op: Any, ranks: int) -> Operation:
    reduction = reduction_of(op, tensor.dtype, ranks)
    call = signature_of("all_reduce", ((tensor.numel(), tensor.dtype),), reduction.name)

    def run(context: GroupContext, staging: Staging) -> str:
        return _all_reduce(context, staging[tensor], reduction)

    tensors = [tensor]
    return Operation(call, tensors, tensors, run, _division(tensors, [reduction]))


def all_reduce_coalesced(tensors: Sequence[Tensor], op: Any, ranks: int) -> Operation:
    if not tensors:
        raise ValueError("expected at least one tensor")
    reductions = [reduction_of(op, tensor.dtype, ranks) for tensor in tensors]

    def run(context: GroupContext, staging: Staging) -> str:
        context.needs_python()
        views = [staging[tensor] for tensor in tensors]
        sizes = [len(view) for view in views]
        if sum(sizes) <= _MOST_TO_PACK * len(sizes) and len({tensor.dtype for tensor in tensors}) == 1:
            packed = memoryview(bytearray().join(views))
            algorithm, results = _all_reduce(context, packed, reductions[0]), cut(packed, sizes)
        else:
            # A tensor that is listed twice must not be summed twice.
            results = [memoryview(bytearray(view)) for view in views] if any_overlap(tensors) else views
            algorithm = _names(
                [_all_reduce(context, *each) for each in zip(results, reductions, strict=True)]
            )
        for view, result, reduction in zip(views, results, reductions, strict=True):
            reduction.finish(result)
            if result is not view:
                view[:] = result
        return algorithm

    signature = tuple((tensor.numel(), tensor.dtype) for tensor in tensors)
    return Operation(
        signature_of("all_reduce_coalesced", signature, reductions[0].name), tensors, tensors, run
    )


def _all_reduce(context: GroupContext, data: memoryview, reduction: Reduction) -> str:
    scaled = _scaled(context, data, reduction)
    algorithm = reduce_bytes(context, scaled, reduction.combine)
    if scaled is not data:
        data[:] = scaled
    return algorithm


def _scaled(context: GroupContext, data: memoryview, reduction: Reduction) -> memoryview:
    if reduction.factor is not None:
        context.needs_python()
    return reduction.scaled(data)


def _division(outputs: Sequence[Tensor], reductions: Sequence[Reduction]) -> Callable[[Staging], None] | None:
    """What is left to do for an average."""

    def finish(staging: Staging) -> None:
        for tensor, reduction in zip(outputs, reductions, strict=True):
            reduction.finish(staging[tensor])

    return finish if any(reduction.divisor != 1 for reduction in reductions) else None


def broadcast(tensor: Tensor, rank: int, root: int, global_root: int) -> Operation:
    def run(context: GroupContext, staging: Staging) -> str:
        return rooted.broadcast(context, staging[tensor], root)

    call = signature_of("broadcast", ((tensor.numel(), tensor.dtype),), f"root {global_root}")
    tensors = [tensor]
    return Operation(call, tensors, tensors, run, reads=rank == root, writes=rank != root)


def reduce(tensor: Tensor, op: Any, rank: int, ranks: int, root: int, global_root: int) -> Operation:
    reduction = reduction_of(op, tensor.dtype, ranks)

    def run(context: GroupContext, staging: Staging) -> str:
        data = staging[tensor]
        scaled = _scaled(context, data, reduction)
        algorithm = rooted.reduce(context, scaled, root, reduction.combine)
        if rank == root and scaled is not data:
            data[:] = scaled
        return algorithm

    call = signature_of("reduce", ((tensor.numel(), tensor.dtype),), f"{reduction.name}, root {global_root}")
    tensors = [tensor]
    finish = _division(tensors, [reduction]) if rank == root else None
    return Operation(call, tensors, tensors, run, finish, writes=rank == root)


def all_gather(pairs: Sequence[tuple[Parts, Tensor]], rank: int) -> Operation:
    """Several `pairs` of output and input make a coalesced call."""
    for parts, tensor in pairs:
        parts.require(tensor, [rank])

    def run(context: GroupContext, staging: Staging) -> str:
        return _names([gather_bytes(context, staging[own], parts.views(staging)) for parts, own in pairs])

    signature = tuple(entry for parts, _ in pairs for entry in parts.signature())
    outputs = [tensor for parts, _ in pairs for tensor in parts.tensors]
    return Operation(
        signature_of(_coalesced("all_gather", pairs), signature), [own for _, own in pairs], outputs, run
    )


def reduce_scatter(pairs: Sequence[tuple[Tensor, Parts]], op: Any, rank: int, ranks: int) -> Operation:
    """Several `pairs` of output and input make a coalesced call."""
    name = _coalesced("reduce_scatter", pairs)
    for tensor, parts in pairs:
        parts.require(tensor, [rank])
    reductions = [reduction_of(op, tensor.dtype, ranks) for tensor, _ in pairs]

    def run(context: GroupContext, staging: Staging) -> str:
        algorithms = []
        for (tensor, parts), reduction in zip(pairs, reductions, strict=True):
            result = out = staging[tensor]
            inputs = [_scaled(context, view, reduction) for view in parts.views(staging)]
            # The output may lie inside the input, where it could overwrite what is yet to be sent.
            if overlap([tensor], parts.tensors):
                context.needs_python()
                result = memoryview(bytearray(len(out)))
            algorithms.append(scatter_sums(context, inputs, result, reduction.combine))
            if result is not out:
                out[:] = result
        return _names(algorithms)

    signature = tuple(entry for _, parts in pairs for entry in parts.signature())
    inputs = [tensor for _, parts in pairs for tensor in parts.tensors]
    outputs, call = [own for own, _ in pairs], signature_of(name, signature, reductions[0].name)
    return Operation(call, inputs, outputs, run, _division(outputs, reductions))


def gather(parts: Parts | None, tensor: Tensor, root: int, global_root: int) -> Operation:
    """Only the root has `parts`."""
    if parts:
        parts.require(tensor, range(len(parts.counts)))

    def run(context: GroupContext, staging: Staging) -> str:
        return rooted.gather(context, staging[tensor], parts.views(staging) if parts else [], root)

    call = signature_of("gather", ((tensor.numel(), tensor.dtype),), f"root {global_root}")
    return Operation(call, [tensor], parts.tensors if parts else [], run)


def scatter(tensor: Tensor, parts: Parts | None, root: int, global_root: int) -> Operation:
    """Only the root has `parts`."""
    if parts:
        parts.require(tensor, range(len(parts.counts)))

    def run(context: GroupContext, staging: Staging) -> str:
        return rooted.scatter(context, parts.views(staging) if parts else [], staging[tensor], root)

    call = signature_of("scatter", ((tensor.numel(), tensor.dtype),), f"root {global_root}")
    return Operation(call, parts.tensors if parts else [], [tensor], run)


def all_to_all(outputs: Parts, inputs: Parts, rank: int) -> Operation:
    if outputs.dtype != inputs.dtype:
        raise ValueError(f"the input is {inputs.dtype}, but the output is {outputs.dtype}")

    def run(context: GroupContext, staging: Staging) -> str:
        sent = inputs.views(staging)
        if overlap(outputs.tensors, inputs.tensors):
            context.needs_python()
            sent = [memoryview(bytes(view)) for view in sent]
        return transpose_bytes(context, sent, outputs.views(staging))

    dtype = str(inputs.dtype).removeprefix("torch.")
    # The sizes differ from rank to rank by right, so they are in the words. The algorithm compares them.
    text = f"all_to_all({dtype}, sending {inputs.counts}, expecting {outputs.counts})"
    sizes = hash_sizes(rank, tuple(inputs.counts), tuple(outputs.counts)) if len(inputs.counts) == 2 else b""
    call = CallSignature("all_to_all", signature_of("all_to_all", (), dtype + sizes.hex()).digest, text)
    return Operation(call, inputs.tensors, outputs.tensors, run)


def _coalesced(name: str, pairs: Sequence[object]) -> str:
    if not pairs:
        raise ValueError("expected at least one tensor")
    return name if len(pairs) == 1 else f"{name}_coalesced"


def _names(algorithms: list[str]) -> str:
    return algorithms[0] if len(algorithms) == 1 else ", ".join(dict.fromkeys(algorithms))
