"""The agent's background tasks, and what becomes of a fault in rankup itself."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from rankup.agent import notes

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]
# It gets the start of a sentence on what has been lost, and the error.
OnError = Callable[[str, Exception], None]


class InternalErrors:
    """An `OnError` that keeps each traceback, and says each loss once."""

    def __init__(self, keep: Callable[[BaseException], Path | None]) -> None:
        self._keep = keep
        self._said: set[str] = set()

    def __call__(self, what: str, error: Exception) -> None:
        path = self._keep(error)
        if what not in self._said:
            self._said.add(what)
            notes.say(f"{what}: {error!r}" + (f". The traceback is in {path}" if path else ""))


class Tasks:
    """Holds on to tasks, which asyncio does not, and hands their errors to `on_error`."""

    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        self._on_error = on_error
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        async def guarded() -> None:
            with self.guarded():
                await work

        self._tasks.add(task := asyncio.create_task(guarded()))
        task.add_done_callback(self._tasks.discard)
        # A task that is cancelled before its first step never gets to `work`.
        task.add_done_callback(lambda _: work.close())
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._on_error(error)
