"""Under --jit-checkpoint the ranks meet once in each step, before any of them changes a weight.

There they agree on whether the scheduler's signal has come, and each learns what it would need to save alone.
From the gate to the end of the step a lock is held. Whoever else gets it has the state of a finished step.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from . import preemption, replication, resuming, training, weights


class StepEnd(NamedTuple):
    """`write` saves that step from one rank, and returns the checkpoint's name. Or there is a `doubt`."""

    doubt: str
    write: Callable[[], str] = str
    # Rank 0's, since the next forward pass moves them.
    buffers: dict[tuple[str, str], Any] = {}  # noqa: RUF012
    # These two show a later change to the weights or the schedule.
    stamp: object = None
    sample: Any = None
    # It has passed once the GPU has made the update.
    event: Any = None


class _Word(NamedTuple):
    """What a rank says at the gate. It travels as a plain tuple."""

    signalled: bool
    has_own_handler: bool
    doubt: str
    digest: int
    # The parts that have changed since the last meeting. On GPUs most generators stand still.
    shared: dict[str, bytes]


class Gate:
    def __init__(self, optimizer: Any, doubt: str = "", share: Callable[[], dict[str, bytes]] = dict) -> None:
        """`doubt` is the framework's reason against any rescue. `share` gives what only this rank knows."""
        self.optimizer, self.lock = optimizer, _thread.allocate_lock()
        self._gpu = None
        try:
            self._own_doubt = replication.doubt(optimizer, resuming.world_size()) or doubt
            self._gpu = next((each.device for each in weights.parameters(optimizer) if each.is_cuda), None)
        except Exception:
            self._own_doubt = "rankup cannot read the optimizer" if optimizer else "no optimizer has stepped"
        self._ddp: Any = None if self._own_doubt else replication.wrapper_of(optimizer)
        self.model: Any = self._ddp and self._ddp.module
        self._parameters = list(self._ddp.parameters()) if self._ddp else []
        self._chosen = weights.chosen(optimizer) if self._ddp else []
        self._share = share
        # As of the last meeting: any rank's reason against a rescue, and what each rank has shared.
        self.doubt, self._digests_agree = self._own_doubt or "no step has finished", True
        self.shared: list[dict[str, bytes]] = [{}] * resuming.world_size()
        self.must_stop = self.is_updating = False
        self._buffers: dict[tuple[str, str], Any] = {}
        self._originals: list[tuple[Any, int]] = []
        self.last = StepEnd(self.doubt)

    def add_doubt(self, doubt: str) -> None:
        self._own_doubt = self._own_doubt or doubt

    def before_update(self) -> None:
        """Where no rescue is possible, the ranks meet at the end of the step instead."""
        if not self.doubt:
            if self._gpu:
                self._wait_for_gradients()
            self._meet(
                [each.grad for each in self._chosen if each.grad is not None and not each.grad.is_sparse]
            )
            self._lock()

    def end_step(self, describe: Callable[[], StepEnd]) -> None:
        """`describe` is called only if a rescue is possible. Afterwards, see `must_stop`."""
        if not self.is_updating:
            self._lock()
            self._meet([])
        if doubt := self.doubt or self._doubt_about_this_step():
            self.last = StepEnd(doubt)
        else:
            self.last = describe()._replace(
                buffers=self._buffers, stamp=self.stamp(), sample=self.sample(), event=self._event()
            )
        self.is_updating = False
        self.lock.release()

    def forget_step(self, why: str) -> None:
        """What the framework does next changes the state, and is no update."""
        with self.lock if not self.is_updating else contextlib.nullcontext():
            self.last = StepEnd(self.doubt or why)

    def stamp(self) -> object:
        """A rate counts where a scheduler sets it. A script that sets it itself does so again on a resume."""
        rates = [group["lr"] for group in self.optimizer.param_groups if "initial_lr" in group]
        rates = [getattr(each, "_version", each) for each in rates]
        return [each._version for each in self._parameters], rates

    def sample(self) -> Any:
        return weights.sample(self._chosen)

    def _lock(self) -> None:
        if not self.is_updating:
            self.lock.acquire()
            self.is_updating = True

    def _wait_for_gradients(self) -> None:
        """On NCCL the CPU runs ahead, and after an abort the queued kernels run on half-reduced gradients.

        So the update is not queued until a later collective of the same communicator has come out right.
        """
        torch, group = sys.modules["torch"], self._ddp.process_group
        present = torch.ones(1, dtype=torch.int32, device=self._gpu)
        torch.distributed.all_reduce(present, group=group)
        if present.item() != group.size():
            raise RuntimeError(
                "rankup: a collective of this step was aborted, so its gradients are not whole"
            )

    def _meet(self, gradients: list[Any]) -> None:
        torch, digest = sys.modules["torch"], 0
        if not self.doubt:
            self._copy_buffers()
        if not self._own_doubt:
            digest = zlib.crc32(repr(weights.sample(self._chosen + gradients).tolist()).encode())
        known = self.shared[training.rank()] if len(self.shared) > 1 else {}
        shared = {} if self._own_doubt else {k: v for k, v in self._share().items() if v != known.get(k)}
        word = _Word(preemption.has_come(), not preemption.is_ours(), self._own_doubt, digest, shared)
        # NCCL sends objects from the current device, which a script need not have set.
        with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
            words = [_Word(*each) for each in resuming.gather(tuple(word))]
        was_in_doubt, self.doubt = self.doubt, next(filter(None, (each.doubt for each in words)), "")
        if was_in_doubt and not self.doubt:
            self._copy_buffers()
        self._digests_agree = len({each.digest for each in words}) == 1
        self.shared = [{**self.shared[rank], **each.shared} for rank, each in enumerate(words)]
        self.must_stop = any(each.signalled for each in words) and not any(
            each.has_own_handler for each in words
        )

    def _copy_buffers(self) -> None:
        found = replication.buffers(self.model)
        self._originals = [(each, each._version) for each in found.values()]
        copies = {key: each.detach().clone() for key, each in found.items()}
        if copies:
            ddp, dist = self._ddp, sys.modules["torch"].distributed
            dist._broadcast_coalesced(ddp.process_group, list(copies.values()), ddp.broadcast_bucket_size, 0)
        self._buffers = copies

    def _doubt_about_this_step(self) -> str:
        if not self._digests_agree:
            return "the ranks' weights or gradients differ"
        now = replication.buffers(self.model).values() if self._originals else ()
        if [(id(each), each._version) for each in now] != [(id(each), at) for each, at in self._originals]:
            return "the model's buffers change during the update"
        return ""

    def _event(self) -> Any:
        device, cuda = self._chosen[0].device, sys.modules["torch"].cuda
        return cuda.current_stream(device).record_event() if device.type == "cuda" else None
