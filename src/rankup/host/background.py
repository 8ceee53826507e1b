"""For work that may never return, as on a file system that hangs.

Its threads are daemons: a pool's would be used up, and would keep the process from exiting.
"""

from __future__ import annotations

import errno
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

# A file system that takes this many seconds over one operation is taken to hang.
PATIENCE = 10.0
HANGS = "its file system does not answer"
# In bytes: what may wait for a `Writer`, and what each piece of work counts beyond its data.
_BACKLOG, _OVERHEAD = 16 << 20, 512


def start(work: Callable[[], T]) -> futures.Future[T]:
    result: futures.Future[T] = futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="rankup-files", daemon=True).start()
    return result


def patiently(work: Callable[[], T]) -> T:
    """Raises TimeoutError, which is an OSError, if `work` hangs. It may still finish later."""
    result = start(work)
    if not futures.wait([result], PATIENCE).done:
        raise TimeoutError(errno.ETIMEDOUT, HANGS)
    return result.result()


class Writer:
    """Does work in order, and never makes the caller wait. `on_loss` hears once why some is lost."""

    def __init__(self, on_loss: Callable[[str], None]) -> None:
        self._on_loss, self._has_lost = on_loss, False
        self._waiting: deque[tuple[Callable[[], object], int]] = deque()
        self._size = 0
        # When the first of those that wait was begun.
        self._begun_at = 0.0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], object], size: int = 0) -> bool:
        """`size` is how many bytes `work` holds on to. Returns False if it is dropped."""
        with self._changed:
            if self._size > _BACKLOG:
                self._lose(f"{HANGS}, or is too slow")
                return False
            if not self._waiting:
                self._begun_at = time.monotonic()
            self._waiting.append((work, size + _OVERHEAD))
            self._size += size + _OVERHEAD
            self._changed.notify_all()
            if not self._thread:
                self._thread = threading.Thread(target=self._work, name="rankup-files", daemon=True)
                self._thread.start()
        return True

    def wait(self) -> None:
        """For what has been submitted. A file system that is known to hang is not waited for again."""
        with self._changed:
            left = PATIENCE - (time.monotonic() - self._begun_at)
            if not self._changed.wait_for(lambda: not self._waiting, left):
                self._lose(HANGS)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                work, size = self._waiting[0]
            try:
                work()
            except Exception as error:
                self._lose(getattr(error, "strerror", "") or repr(error))
            with self._changed:
                self._waiting.popleft()
                self._size -= size
                self._begun_at = time.monotonic()
                self._changed.notify_all()

    def _lose(self, why: str) -> None:
        if not self._has_lost:
            self._has_lost = True
            self._on_loss(why)
