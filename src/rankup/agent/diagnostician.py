"""Runs diagnoses in a thread, so that the agent's loop and its deadlines never wait for one."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable

from rankup.coordinator.diagnosis import DiagnosisTask
from rankup.job.events import Diagnosis


class Diagnostician:
    """One runs at a time. Of each kind only the newest waits, so one that never ends costs no memory."""

    def __init__(self, emit: Callable[[Diagnosis], None], on_error: Callable[[Exception], None]) -> None:
        self._emit, self._on_error = emit, on_error
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[type[Diagnosis], DiagnosisTask] = {}
        self._running: DiagnosisTask | None = None

    def submit(self, task: DiagnosisTask) -> None:
        self._waiting[type(task.on_error)] = task
        self._start_next()

    def _start_next(self) -> None:
        if self._waiting and not self._running:
            task = self._running = self._waiting.pop(next(iter(self._waiting)))
            # Not an executor's, which the interpreter would wait for at its exit.
            threading.Thread(target=self._run, args=(task,), name="rankup-diagnosis", daemon=True).start()

    def _run(self, task: DiagnosisTask) -> None:
        try:
            found, fault = task.run(), None
        except Exception as error:
            found, fault = task.on_error, error
        with contextlib.suppress(RuntimeError):  # The job is over, and its loop closed.
            self._loop.call_soon_threadsafe(self._finish, found, fault)

    def _finish(self, found: Diagnosis, fault: Exception | None) -> None:
        self._running = None
        if fault:
            self._on_error(fault)
        self._emit(found)
        self._start_next()
