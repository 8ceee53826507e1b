"""Tells the agent where a training begins, how far it gets, and what it saves. It changes none of that."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from . import channel, protocol, weights
from .rank import nameless_file, rank_above, this_process

# Node 0 judges a start at once. If it cannot, the job trains.
_VERDICT_TIME = 60.0
# After so many steps of other optimizers, the first was only a prelude, and says nothing of a checkpoint.
_LEFT_BEHIND = 10
_MODES = ("", "report", "recover", "jit")


def is_on(least: protocol.CheckpointMode = "report") -> bool:
    mode = os.environ.get(protocol.CHECKPOINTS_VARIABLE, "")
    return mode in _MODES[_MODES.index(least) :]


def is_watched() -> bool:
    """A rank's helper may train or save something too, which is not the job's progress."""
    return not this_process.is_helper and (this_process.is_rank or not rank_above())


def rank() -> int:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_rank())
    number = os.environ.get("RANK", "")
    return int(number) if number.isdecimal() else 0


class Training:
    """A script may have several trainings, one after another. This is the latest."""

    def __init__(self) -> None:
        # Whether a framework says when it begins and steps. Otherwise the optimizer's hooks do.
        self.is_led = False
        self.steps, self._began_at = 0, 0.0
        self._optimizer: weakref.ref[Any] | None = None
        self._newest: weakref.ref[Any] | None = None
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_stepping = self._has_saved = False
        self._steps_of_others = 0
        self._page: Any = None
        # The threads that are inside a save, whose parts are no saves of their own.
        self._saving: set[int] = set()

    @property
    def optimizer(self) -> Any:
        return self._optimizer and self._optimizer()

    def note_optimizer(self, optimizer: Any) -> None:
        self._newest = weakref.ref(optimizer)

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        if optimizer not in self._seen and (has_closure or _has_gradients(optimizer)):
            self._seen.add(optimizer)
            # A second optimizer that joins early, as a GAN's does, belongs to the same training.
            if self.optimizer is None or self._has_saved:
                self.begin(optimizer)
        self._is_stepping |= optimizer is self.optimizer
        self._steps_of_others = 0 if optimizer is self.optimizer else self._steps_of_others + 1

    def after_step(self, optimizer: Any) -> None:
        # A subclass that calls its parent's `step` sets the hooks off twice.
        if self._is_stepping and optimizer is self.optimizer:
            self._is_stepping = False
            self.count_step()

    def begin(self, optimizer: Any, framework: str = "", step: int | None = None) -> None:
        """After a restart this returns only if the job is to go on."""
        self._optimizer, self._has_saved, self.steps = weakref.ref(optimizer), False, 0
        self.publish(protocol.PAGE_STEPS, 0)
        self._ask_to_begin(optimizer, framework, step)
        self._began_at = time.monotonic()

    def count_step(self) -> None:
        self.steps += 1
        self.publish(protocol.PAGE_STEPS, self.steps)
        self.publish(protocol.PAGE_MILLISECONDS, int(1000 * (time.monotonic() - self._began_at)))

    def publish(self, index: int, value: int) -> None:
        """In memory that the agent shares, so that it costs no system call and outlives a crash."""
        if self._page is None:
            import mmap

            os.ftruncate(fd := nameless_file(), mmap.PAGESIZE)
            self._page = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("q")
            channel.call(protocol.Counting(kind="counting"), fds=[fd])
            os.close(fd)
        self._page[index] = value

    @contextlib.contextmanager
    def saving(self, path: str, announce: bool = False, pointer: str = "") -> Iterator[None]:
        """Around this rank's part of a checkpoint. If it is announced, the agent knows of a torn one."""
        if self.is_saving or not is_watched():
            yield
            return
        path = os.path.abspath(path)
        if self._optimizer is None and (newest := self._newest and self._newest()):
            self._ask_to_begin(newest, overwrites=path)
        if announce:
            channel.call(protocol.Saving(kind="saving", rank=rank(), path=path, pointer=pointer))
        with self.unreported():
            yield
        self._has_saved = self._optimizer is not None
        if announce or rank() == 0:
            self.report_save(path)

    @contextlib.contextmanager
    def unreported(self) -> Iterator[None]:
        self._saving.add(_thread.get_ident())
        try:
            yield
        finally:
            self._saving.discard(_thread.get_ident())

    @property
    def is_saving(self) -> bool:
        return _thread.get_ident() in self._saving

    def is_checkpoint(self, saved: Any) -> bool:
        optimizer = self.optimizer or (self._newest and self._newest())
        try:
            return bool(optimizer) and weights.are_in(saved, optimizer)
        except Exception:
            return False

    def report_save(self, path: str) -> None:
        is_followed = self.optimizer and (self.is_led or self._steps_of_others < _LEFT_BEHIND)
        state = _state(self.optimizer) if rank() == 0 and is_followed else None
        channel.call(protocol.Saved(kind="saved", rank=rank(), path=path, steps=self.steps, state=state))

    def _ask_to_begin(
        self, optimizer: Any, framework: str = "", step: int | None = None, overwrites: str = ""
    ) -> None:
        if rank() == 0:
            message = protocol.Beginning(
                kind="beginning",
                state=_state(optimizer),
                framework=framework,
                step=step,
                overwrites=overwrites,
            )
            channel.call(message, _VERDICT_TIME)


def _has_gradients(optimizer: Any) -> bool:
    try:
        return weights.has_gradients(optimizer)
    except Exception:  # as for a tensor of a subclass that lacks the operation
        return True


def _state(optimizer: Any) -> protocol.TrainingState:
    try:
        steps = weights.steps_taken(optimizer)
    except Exception:  # as for an optimizer that keeps its state in a form of its own
        steps = None
    return protocol.TrainingState(weights=weights.fingerprint(optimizer), optimizer_steps=steps)


current = Training()
# A child must not count on its parent's page.
os.register_at_fork(after_in_child=lambda: vars(current).update(vars(Training())))
