"""The methods that torch calls on a backend. They only translate its conventions into operations."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack as active_modes
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

from rankup.backend import cuda, operations, sparse
from rankup.backend.calls import timeout_of
from rankup.backend.communicator import Called, Communicator
from rankup.backend.dynamo import never_compiled
from rankup.backend.frames import ANY_SOURCE
from rankup.backend.operations import Operation, Parts
from rankup.backend.work import Handle, Work

NAME = "rankup"
_EXIT_PATIENCE = 5.0

Tensors = Sequence[Tensor]


# Torch's own methods are overloaded to take a bare tensor, or an operation or root in place of the options.
def _only(tensors: Tensor | Tensors) -> Tensor:
    if type(tensors) is not list and isinstance(tensors, Tensor):  # The second test is slow.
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


class _Asked(NamedTuple):
    operation: Operation
    opts: Any
    timeout: timedelta | None = None


def _collective(translate: Callable[..., _Asked], name: str = "") -> Callable[..., Handle]:
    """Make a method for torch, which has the core repeat the call if it can, and else translates it."""
    name = name or translate.__name__

    @functools.wraps(translate)
    def method(self: Collectives, *args: Any, **kwargs: Any) -> Handle:
        if self._batch is None and not (kwargs or profiler._is_profiler_enabled or active_modes()):
            communicator = self._communicator
            if outcome := communicator.repeat(name, args):
                return communicator.ended if outcome is True else communicator.handle_of(*outcome)
        issue = functools.partial(self._translate, translate, name, args, kwargs)
        return self._under_modes(issue, name, *args, **kwargs) if active_modes() else issue()

    return method


@never_compiled
class Collectives:
    """What `RankupBackend` and `RankupGroup` have in common."""

    bound_device_id: torch.device | None

    def _join(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: timedelta) -> None:
        self._rank, self._size, self._ranks = rank, len(ranks), list(ranks)
        self._batch: list[Handle] | None = None
        self._communicator = Communicator(store, rank, ranks, name, timeout.total_seconds())
        weakref.finalize(self, self._communicator.close, _EXIT_PATIENCE)

    def _under_modes(self, issue: Callable[[], Handle], name: str, /, *args: Any, **kwargs: Any) -> Handle:
        """Behind the dispatcher, the modes have seen the call already."""
        return issue()

    def _translate(
        self, translate: Callable[..., _Asked], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Handle:
        return self._submit(*translate(self, *args, **kwargs), None if kwargs else (name, args))

    def _submit(
        self, operation: Operation, opts: Any, timeout: timedelta | None, called: Called | None = None
    ) -> Handle:
        seconds = timeout_of(opts, timeout)
        # Releases that do not say whether the caller will wait are served as if it will not.
        blocking = not getattr(opts, "asyncOp", True)
        return self._issue(
            operation.call.name, self._communicator.submit, operation, blocking, seconds, called
        )

    def _post(self, sending: bool, tensors: Tensors, peer: int, tag: int) -> Handle:
        post = self._communicator.mailbox.post
        if self._batch is None and not (profiler._is_profiler_enabled or active_modes()):
            return post(sending, _only(tensors), peer, tag)
        name = "send" if sending else "recv"
        issue = functools.partial(self._issue, name, post, sending, _only(tensors), peer, tag)
        method, args = (
            ("recv_anysource", (tensors, tag)) if peer == ANY_SOURCE else (name, (tensors, peer, tag))
        )
        return self._under_modes(issue, method, *args) if active_modes() else issue()

    def _issue(self, name: str, issue: Callable[..., Handle], *arguments: Any) -> Handle:
        if profiler._is_profiler_enabled:
            # A span of the call alone: to end it later, on our thread, would race with the profiler's stop.
            with profiler.record_function(f"{NAME}:{name}"):
                work = issue(*arguments)
        else:
            work = issue(*arguments)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _member(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"rank {rank} is not in this group of {self._size}")
        return rank

    def _root(self, opts: Any, root: int) -> tuple[int, int]:
        """The root's rank in the group, and its global rank."""
        root = self._member(root if opts is None else getattr(opts, "rootRank", opts))
        return root, self._ranks[root]

    @_collective
    def allreduce(
        self,
        tensors: Tensor | Tensors,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        op: Any = dist.ReduceOp.SUM,
    ) -> _Asked:
        tensor = _only(tensors)
        plan = sparse.all_reduce if tensor.is_sparse else operations.all_reduce
        return _Asked(plan(tensor, _op(opts, op), self._size), opts, timeout)

    @_collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> _Asked:
        op = _op(opts, dist.ReduceOp.SUM)
        return _Asked(operations.all_reduce_coalesced(list(tensors), op, self._size), opts)

    @_collective
    def broadcast(
        self, tensors: Tensor | Tensors, opts: Any = None, timeout: timedelta | None = None, *, root: int = 0
    ) -> _Asked:
        return _Asked(
            operations.broadcast(_only(tensors), self._rank, *self._root(opts, root)), opts, timeout
        )

    @_collective
    def reduce(
        self,
        tensors: Tensor | Tensors,
        opts: Any = None,
        op: Any = dist.ReduceOp.SUM,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> _Asked:
        op = getattr(opts, "reduceOp", op)
        return _Asked(
            operations.reduce(_only(tensors), op, self._rank, self._size, *self._root(opts, root)),
            opts,
            timeout,
        )

    @_collective
    def allgather(
        self, outputs: Any, inputs: Tensor | Tensors, opts: Any = None, timeout: timedelta | None = None
    ) -> _Asked:
        pairs = [(Parts(_only_list(outputs), self._size), _only(inputs))]
        return _Asked(operations.all_gather(pairs, self._rank), opts, timeout)

    @_collective
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Asked:
        return _Asked(operations.all_gather([(Parts(output, self._size), input)], self._rank), opts)

    @_collective
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Asked:
        pairs = [(Parts(output, self._size), own) for output, own in zip(outputs, inputs, strict=True)]
        return _Asked(operations.all_gather(pairs, self._rank), opts)

    @_collective
    def allgather_coalesced(
        self, output_lists: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> _Asked:
        if any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ValueError(f"each output list must have {len(inputs)} tensors, one for each input")
        pairs = [
            (Parts([each[index] for each in output_lists], self._size), own)
            for index, own in enumerate(inputs)
        ]
        return _Asked(operations.all_gather(pairs, self._rank), opts)

    @_collective
    def reduce_scatter(
        self,
        outputs: Tensor | Tensors,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        op: Any = dist.ReduceOp.SUM,
    ) -> _Asked:
        pairs = [(_only(outputs), Parts(_only_list(inputs), self._size))]
        return _Asked(operations.reduce_scatter(pairs, _op(opts, op), self._rank, self._size), opts, timeout)

    @_collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Asked:
        pairs, op = [(output, Parts(input, self._size))], _op(opts, dist.ReduceOp.SUM)
        return _Asked(operations.reduce_scatter(pairs, op, self._rank, self._size), opts)

    @_collective
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Asked:
        pairs = [(own, Parts(tensor, self._size)) for own, tensor in zip(outputs, inputs, strict=True)]
        op = _op(opts, dist.ReduceOp.SUM)
        return _Asked(operations.reduce_scatter(pairs, op, self._rank, self._size), opts)

    @_collective
    def gather(
        self,
        outputs: Any,
        inputs: Tensor | Tensors,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> _Asked:
        root, global_root = self._root(opts, root)
        parts = Parts(_only_list(outputs), self._size) if root == self._rank else None
        return _Asked(operations.gather(parts, _only(inputs), root, global_root), opts, timeout)

    @_collective
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Asked:
        root, global_root = self._root(opts, 0)
        parts = Parts(output, self._size) if root == self._rank else None
        return _Asked(operations.gather(parts, input, root, global_root), opts)

    @_collective
    def scatter(
        self,
        outputs: Tensor | Tensors,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        *,
        root: int = 0,
    ) -> _Asked:
        root, global_root = self._root(opts, root)
        parts = Parts(_only_list(inputs), self._size) if root == self._rank else None
        return _Asked(operations.scatter(_only(outputs), parts, root, global_root), opts, timeout)

    @_collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Asked:
        return _Asked(
            operations.all_to_all(Parts(outputs, self._size), Parts(inputs, self._size), self._rank), opts
        )

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> _Asked:
        outputs, inputs = Parts(output, self._size, output_splits), Parts(input, self._size, input_splits)
        return _Asked(operations.all_to_all(outputs, inputs, self._rank), opts)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Handle:
        # Scripts written for NCCL count on a barrier to wait for their GPU work too.
        cuda.synchronize(getattr(opts, "device_ids", ()), self.bound_device_id, self._communicator.gpus)
        return self._barrier(*filter(None, (opts, timeout)))

    @functools.partial(_collective, name="barrier")
    def _barrier(self, opts: Any = None, timeout: timedelta | None = None) -> _Asked:
        return _Asked(operations.barrier(), opts, opts if isinstance(opts, timedelta) else timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that miss it. Torch's C++ side gives options for `timeout`."""
        self._submit(operations.barrier(), None, getattr(timeout, "timeout", timeout)).wait()

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Handle:
        return self._post(True, tensors, self._member(dstRank), tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Handle:
        return self._post(False, tensors, self._member(srcRank), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Handle:
        return self._post(False, tensors, ANY_SOURCE, tag)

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
