"""The methods that torch calls on a backend. They only translate its conventions into operations."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

from rankup.backend import cuda, operations, sparse
from rankup.backend.calls import timeout_of
from rankup.backend.communicator import Communicator
from rankup.backend.dynamo import never_compiled
from rankup.backend.operations import Operation, Parts
from rankup.backend.work import Work

NAME = "rankup"
_EXIT_PATIENCE = 5.0

_OPTIONS = frozenset((dist.AllreduceOptions, dist.BroadcastOptions, dist.BarrierOptions))

Tensors = Sequence[Tensor]


# Torch's own methods are overloaded to take a bare tensor, or an operation or root in place of the options.
def _only(tensors: Tensor | Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise ValueError(f"rankup takes one tensor from each rank, not {len(tensors)}")
    return tensors[0]


def _only_list(lists: Any) -> Any:
    if lists and isinstance(lists[0], Tensor):
        return lists
    if len(lists) != 1:
        raise ValueError(f"rankup takes one list of tensors from each rank, not {len(lists)}")
    return lists[0]


def _op(opts: Any, op: Any) -> Any:
    return op if opts is None else getattr(opts, "reduceOp", opts)


def _profiled(name: str, issue: Callable[..., Work], *arguments: Any) -> Work:
    """A span of the call alone: to end it later, on our thread, would race with the profiler's stop."""
    with profiler.record_function(f"{NAME}:{name}"):
        return issue(*arguments)


@never_compiled
class Collectives:
    """What `RankupBackend` and `RankupGroup` have in common."""

    bound_device_id: torch.device | None

    def _join(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: timedelta) -> None:
        self._rank, self._size, self._ranks = rank, len(ranks), list(ranks)
        self._batch: list[Work] | None = None
        self._communicator = Communicator(store, rank, ranks, name, timeout.total_seconds())
        weakref.finalize(self, self._communicator.close, _EXIT_PATIENCE)

    def _submit(self, operation: Operation, opts: Any, timeout: timedelta | None = None) -> Work:
        seconds = timeout_of(opts, timeout)
        # Releases that do not say whether the caller will wait are served as if it will not.
        blocking = not getattr(opts, "asyncOp", True)
        return self._issue(operation.call.name, self._communicator.submit, operation, blocking, seconds)

    def _issue(self, name: str, issue: Callable[..., Work], *arguments: Any) -> Work:
        work = _profiled(name, issue, *arguments) if profiler._is_profiler_enabled else issue(*arguments)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _may_repeat(self, opts: Any) -> bool:
        """Whether the short way is open: it takes torch's options, and knows no profiler and no batch."""
        return (
            type(opts) in _OPTIONS
            and self._batch is None
            and not profiler._is_profiler_enabled
            and bool(self._communicator.compiled)
        )

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"rank {rank} is not in this group of {self._size}")
        return rank

    def _root(self, opts: Any, root: int) -> tuple[int, int]:
        """The root's rank in the group, and its global rank."""
        root = self._member(root if opts is None else getattr(opts, "rootRank", opts))
        return root, self._ranks[root]

    def allreduce(
        self,
        tensors: Tensor | Tensors,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        op: Any = dist.ReduceOp.SUM,
    ) -> Work:
        tensor = _only(tensors)
        if self._may_repeat(opts):
            call = operations.plain_all_reduce(
                tensor.numel(), tensor.dtype, int(opts.reduceOp.op), self._size
            )
            if work := self._communicator.repeat(call, tensor, opts):
                return work
        plan = sparse.all_reduce if tensor.is_sparse else operations.all_reduce
        return self._submit(plan(tensor, _op(opts, op), self._size), opts, timeout)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _op(opts, dist.ReduceOp.SUM)
        return self._submit(operations.all_reduce_coalesced(list(tensors), op, self._size), opts)

    def broadcast(
        self, tensors: Tensor | Tensors, opts: Any = None, timeout: timedelta | None = None, *, root: int = 0
    ) -> Work:
        tensor, (root, global_root) = _only(tensors), self._root(opts, root)
        if self._may_repeat(opts):
            call = operations.broadcast_signature(tensor.numel(), tensor.dtype, global_root)
            if work := self._communicator.repeat(call, tensor, opts):
                return work
        return self._submit(operations.broadcast(tensor, root, global_root), opts, timeout)

    def reduce(
        self,
        tensors: Tensor | Tensors,
        opts: Any = None,
        op: Any = dist.ReduceOp.SUM,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> Work:
        op = getattr(opts, "reduceOp", op)
        return self._submit(
            operations.reduce(_only(tensors), op, self._size, *self._root(opts, root)), opts, timeout
        )

    def allgather(
        self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        pairs = [(Parts(_only_list(outputs), self._size), _only(inputs))]
        return self._submit(operations.all_gather(pairs, self._rank), opts, timeout)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._submit(operations.all_gather([(Parts(output, self._size), input)], self._rank), opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        pairs = [(Parts(output, self._size), own) for output, own in zip(outputs, inputs, strict=True)]
        return self._submit(operations.all_gather(pairs, self._rank), opts)

    def allgather_coalesced(self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"each output list must have {len(inputs)} tensors, one for each input")
        pairs = [
            (Parts([each[index] for each in output_lists], self._size), own)
            for index, own in enumerate(inputs)
        ]
        return self._submit(operations.all_gather(pairs, self._rank), opts)

    def reduce_scatter(
        self,
        outputs: Tensor | Tensors,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        op: Any = dist.ReduceOp.SUM,
    ) -> Work:
        pairs = [(_only(outputs), Parts(_only_list(inputs), self._size))]
        return self._submit(
            operations.reduce_scatter(pairs, _op(opts, op), self._rank, self._size), opts, timeout
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        pairs = [(own, Parts(tensor, self._size)) for own, tensor in zip(outputs, inputs, strict=True)]
        op = _op(opts, dist.ReduceOp.SUM)
        return self._submit(operations.reduce_scatter(pairs, op, self._rank, self._size), opts)

    def gather(
        self,
        outputs: Any,
        inputs: Tensor | Tensors,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> Work:
        root, global_root = self._root(opts, root)
        parts = Parts(_only_list(outputs), self._size) if root == self._rank else None
        return self._submit(operations.gather(parts, _only(inputs), root, global_root), opts, timeout)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        root, global_root = self._root(opts, 0)
        parts = Parts(output, self._size) if root == self._rank else None
        return self._submit(operations.gather(parts, input, root, global_root), opts)

    def scatter(
        self,
        outputs: Tensor | Tensors,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> Work:
        root, global_root = self._root(opts, root)
        parts = Parts(_only_list(inputs), self._size) if root == self._rank else None
        return self._submit(operations.scatter(_only(outputs), parts, root, global_root), opts, timeout)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._submit(
            operations.all_to_all(Parts(outputs, self._size), Parts(inputs, self._size)), opts
        )

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        outputs, inputs = Parts(output, self._size, output_splits), Parts(input, self._size, input_splits)
        return self._submit(operations.all_to_all(outputs, inputs), opts)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:
        # Scripts written for NCCL count on a barrier to wait for their GPU work too.
        cuda.synchronize(getattr(opts, "device_ids", ()), self.bound_device_id, self._communicator.gpus)
        if self._may_repeat(opts) and (work := self._communicator.repeat(operations.BARRIER, None, opts)):
            return work
        return self._submit(operations.barrier(), opts, opts if isinstance(opts, timedelta) else timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that miss it. Torch's C++ side gives options for `timeout`."""
        self._submit(operations.barrier(), None, getattr(timeout, "timeout", timeout)).wait()

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        return self._issue(
            "send", self._communicator.mailbox.send, _only(tensors), self._member(dstRank), tag
        )

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        return self._issue(
            "recv", self._communicator.mailbox.recv, _only(tensors), self._member(srcRank), tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._issue("recv", self._communicator.mailbox.recv, _only(tensors), None, tag)

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch, None
        return Work.of_all(batch or [])

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        self._communicator.close(None)

    def abort(self) -> None:
        self._communicator.close(0)

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._communicator.recorder.enqueued
