"""The handle of an operation."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

_state = threading.RLock()  # The garbage collector may close a group, and so end handles, under it.

# In older releases, torch's C++ side holds a handle without its Python half, and waits for ever once that is
# freed. There a handle is kept until somebody has waited for it.
_MUST_PIN = torch.__version__ < "2.7"
_MOST_PINNED = 1024
_pinned: dict[int, Work] = {}


class Work(dist.Work):
    def __init__(
        self, outputs: Sequence[torch.Tensor], block: Callable[[Work, float | None], None] | None
    ) -> None:
        """`block(work, seconds)` waits for the end or raises; None is for an operation that has ended."""
        super().__init__()
        self.source = -1
        self._outputs = list(outputs)
        self._block = block
        self._done = block is None
        self._error: BaseException | None = None
        self._promise: Future[None] | None = None
        self._callbacks: list[Callable[[], None]] = []
        if block is not None:
            self._running = threading.Lock()
            self._running.acquire()
        if _MUST_PIN:
            with _state:
                _pinned[id(self)] = self
                if len(_pinned) > _MOST_PINNED:
                    del _pinned[next(iter(_pinned))]

    @classmethod
    def of_all(cls, works: Sequence[Work]) -> Work:
        """One handle that ends when all of `works` have."""
        if not works:
            return cls([], None)

        def block(whole: Work, seconds: float | None) -> None:
            for work in works:
                work.wait(timedelta(seconds=seconds or 0))
            whole.sleep(None)

        whole = cls([tensor for work in works for tensor in work._outputs], block)
        remaining = list(works)

        def one_ended() -> None:
            if remaining.pop() is works[0]:
                whole.finish(next((work._error for work in works if work._error), None))

        for work in works:
            work._when_done(one_ended)
        return whole

    def _when_done(self, callback: Callable[[], None]) -> None:
        """Several times quicker than a future's callback."""
        self._unpin()
        with _state:
            if not self._done:
                self._callbacks.append(callback)
                return
        callback()

    def finish(self, error: BaseException | None = None) -> None:
        with _state:
            self._error, self._done = error, True
            promise, self._promise = self._promise, None
        while self._callbacks:
            self._callbacks.pop()()
        self._running.release()
        if promise is not None:
            promise.set_result(None)

    def sleep(self, seconds: float | None) -> bool:
        """Wait up to `seconds` for the end, and return whether it came."""
        limit = -1 if seconds is None else min(seconds, threading.TIMEOUT_MAX)
        if not self._done and self._running.acquire(timeout=limit):
            self._running.release()
        return self._done

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._unpin()
        if self._block and not self._done:
            self._block(self, timeout.total_seconds() if timeout and timeout > timedelta() else None)
        if self._error is not None:
            raise self._error
        return True

    def _unpin(self) -> None:
        if _MUST_PIN:
            with _state:
                _pinned.pop(id(self), None)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._done

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        self._unpin()
        with _state:
            promise = self._promise or Future(devices=list({t.device for t in self._outputs if t.is_cuda}))
            done = self._done
            if not done:
                self._promise = promise
        if done:
            promise.set_result(None)
        # Only a callback that raises gives a future an error that C++, and so DDP, can see.
        return promise.then(lambda _: self.result())
