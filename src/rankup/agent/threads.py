"""For work that may never return, as on a file system that hangs."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """On a thread of its own, which takes none from a pool and does not keep the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="rankup-files", daemon=True).start()
    return result


def detached(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.wrap_future(start(work))
