"""The handle of an operation. It holds no lock that a signal handler or a finalizer could wait for."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

from rankup.backend import futures
from rankup.backend.calls import timeout_of
from rankup.backend.cuda import BackendThread
from rankup.backend.dynamo import never_compiled

# In older releases, torch's C++ side holds a handle without its Python half, and waits for ever once that is
# freed. There a handle is kept until somebody has waited for it.
MUST_PIN = torch.__version__ < "2.7"
_MOST_PINNED = 1024
_pinned: OrderedDict[int, Handle] = OrderedDict()

_get_future = dist.Work.get_future
_NO_FUTURE: Future[list[torch.Tensor]] = Future()
_unwrapping: dict[int, list[Handle]] = {}  # By the frame that asks, since a signal handler shares its thread.


@never_compiled
class Handle(dist.Work):
    """What the handles of collectives and of messages have in common."""

    _outputs: list[torch.Tensor]
    _scheduler: futures.CallOrder | None = None

    @staticmethod
    def behind(handle: dist.Work) -> Handle | None:
        """The handle of ours that torch has wrapped in `handle`, if any. Only `get_future` reaches it."""
        found = _unwrapping[id(sys._getframe())] = []
        try:
            with contextlib.suppress(RuntimeError):  # Gloo's send and recv have no future.
                _get_future(handle)
        finally:
            del _unwrapping[id(sys._getframe())]
        return found[0] if found else None

    def has_finished(self) -> bool:
        raise NotImplementedError

    def when_done(self, callback: Callable[[], None]) -> None:
        """Several times quicker than a future's callback."""
        raise NotImplementedError

    def _pin(self) -> None:
        _pinned[id(self)] = self
        if len(_pinned) > _MOST_PINNED:
            _pinned.popitem(last=False)

    def _unpin(self) -> None:
        _pinned.pop(id(self), None)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.has_finished()

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        return self.source_rank()

    def get_future(self) -> Future[list[torch.Tensor]]:
        if _unwrapping and (found := _unwrapping.get(id(sys._getframe().f_back))) is not None:
            found.append(self)
            return _NO_FUTURE
        gpus = list({tensor.device for tensor in self._outputs if tensor.is_cuda})
        future, complete = futures.make(self.result, gpus, self._scheduler)
        # A message ends in the thread that serves all messages, which a user's callback must not hold up.
        in_own_thread = self._scheduler is None and not self.has_finished()
        self.when_done(BackendThread(target=complete, daemon=True).start if in_own_thread else complete)
        return future


@never_compiled
class Work(Handle):
    """One that ends when Python says so."""

    # Whether the core has done it all, though the worker may still be waiting for the GIL to say so.
    ended_in_core: Callable[[], bool] | None = None

    def __init__(
        self,
        outputs: Sequence[torch.Tensor],
        block: Callable[[Work, float | None], None] | None,
        scheduler: futures.CallOrder | None = None,
    ) -> None:
        """`block(work, seconds)` waits for the end or raises; None is for an operation that has ended."""
        super().__init__()
        self.source = -1
        self._outputs = list(outputs)
        self._block = block
        self._done = block is None
        self._error: BaseException | None = None
        self._scheduler = scheduler
        if block is not None:
            self._callbacks: list[Callable[[], None]] = []
            self._running = threading.Lock()
            self._running.acquire()
        if MUST_PIN:
            self._pin()

    @classmethod
    def of_all(cls, works: Sequence[Handle]) -> Work:
        """One handle that ends when all of `works` have."""
        if not works:
            return cls([], None)

        def block(whole: Work, seconds: float | None) -> None:
            for work in works:
                work.wait(timedelta(seconds=seconds or 0))
            whole.sleep(None)

        # Messages end outside the order of the collectives, so a batch with one holds no place in it.
        scheduler = works[0]._scheduler if all(work._scheduler for work in works) else None
        whole = cls([tensor for work in works for tensor in work._outputs], block, scheduler)
        remaining = list(works)

        def one_ended() -> None:
            if remaining.pop() is works[0]:
                whole.finish(next(filter(None, (work.exception() for work in works)), None))

        for work in works:
            work.when_done(one_ended)
        return whole

    def when_done(self, callback: Callable[[], None]) -> None:
        self._unpin()
        if not self._done:
            self._callbacks.append(callback)
            if not self._done:
                return
            try:
                self._callbacks.remove(callback)
            except ValueError:  # It ended just now, and `finish` has taken the callback.
                return
        callback()

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error
        self._done = True
        self._running.release()
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                break
            callback()

    def sleep(self, seconds: float | None) -> bool:
        """Wait up to `seconds` for the end, and return whether it came."""
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if not self._done and self._running.acquire(timeout=limit):
            self._running.release()
        return self._done

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._unpin()
        if self._block and not self._done:
            self._block(self, timeout_of(None, timeout))
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._done or (self.ended_in_core is not None and self.ended_in_core())

    def has_finished(self) -> bool:
        return self._done

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        return self.source


@never_compiled
class Ended(Work):
    """The quickest to wait for."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True
