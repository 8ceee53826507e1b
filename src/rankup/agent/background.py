"""Work beside the agent's loop, which must never block."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# Gets each fault in rankup's own code, to keep its traceback.
OnError = Callable[[Exception], object]
# Apart from the loop's own threads, which a file system that hangs can use up.
_PROC_THREADS = ThreadPoolExecutor(4, "rankup-proc")


async def read_proc(read: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_PROC_THREADS, read)


class Tasks:
    """Tasks that end together. One that raises costs only its own work."""

    def __init__(self, on_error: OnError) -> None:
        self._on_error = on_error
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)
        return task

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_error(error)
