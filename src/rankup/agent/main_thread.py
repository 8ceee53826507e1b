"""Runs blocking work for the event loop on the main thread, the only one that can be interrupted."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
# It is ignored by default, so one that comes late does no harm.
_INTERRUPT = signal.SIGURG


class _Interrupted(BaseException):
    pass


class MainThread:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._running: Future[Any] | None = None
        self._unwanted: set[Future[Any]] = set()
        signal.signal(_INTERRUPT, self._interrupt)

    async def run(self, work: Callable[[], T]) -> T:
        """If this is cancelled, `work` gets an exception wherever it is, and cleans up."""
        result: Future[T] = Future()
        self._waiting.put((work, result))
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._unwanted.add(result)
            result.add_done_callback(self._unwanted.discard)
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            raise

    def serve(self, until: Future[T]) -> T:
        until.add_done_callback(lambda _: self._waiting.put(None))
        while not until.done():
            # A signal that the kernel gave to another thread is handled only when this one wakes.
            with contextlib.suppress(queue.Empty):
                if order := self._waiting.get(timeout=0.5):
                    self._do(*order)
        return until.result()

    def _do(self, work: Callable[[], T], result: Future[T]) -> None:
        if not result.set_running_or_notify_cancel():
            return
        try:
            try:
                self._running = result
                self._interrupt()
                value = work()
            finally:
                self._running = None
        except (Exception, _Interrupted) as error:
            result.set_exception(error)
        else:
            result.set_result(value)

    def _interrupt(self, *_: object) -> None:
        if self._running in self._unwanted:
            self._running = None
            raise _Interrupted
