"""The order of a group's collectives, and the thread that each runs in.

They run one at a time, in the order of the calls. A blocking call runs in the caller's thread when nothing
is queued, which saves two thread switches. Any other goes to the worker thread.

A future's callback holds a place in that order from the moment when it is added, and the collectives that it
calls take this place. The order is then the same on a rank where the future had ended, so that the callback
ran at once, and on one where it ran later. It is also NCCL's order, which DDP's PowerSGD hook relies on.

With the C core, a repeated collective that finds the group idle begins at once, in the `Runner`. If it does
not end there, it is left to the worker as a job, which comes before everything in the queue.

A caller never waits for a lock here, so a signal handler or a finalizer may call in between any two lines.
"""

from __future__ import annotations

import functools
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankup.backend import signals
from rankup.backend.cuda import BackendThread
from rankup.backend.native import core
from rankup.backend.recorder import Entry, Recorder
from rankup.backend.repeats import Repeat
from rankup.backend.work import Work

RestOf = Callable[[Any], tuple[Callable[[], None], Work]]
"""For a job that the `Runner` has left: what is yet to run of that collective, and its handle."""


@dataclass(slots=True)
class _Collective:
    place: int
    run: Callable[[], None]
    work: Work
    entry: Entry
    number: int = 0  # Known when it starts, since a callback's collective may yet go ahead of it.


class _Callback(NamedTuple):
    place: int
    is_due: Callable[[], bool]
    run: Callable[[], None]


class Scheduler:
    def __init__(
        self, recorder: Recorder, repeats: dict[bytes, Repeat] | None, stamp: memoryview, rest_of: RestOf
    ) -> None:
        """Without the core there are no `repeats`."""
        self._rest_of = rest_of
        self.closed = False
        self._recorder = recorder
        recorder.queued = self._queued_entries
        self._places = itertools.count(1)
        self._collectives: deque[_Collective] = deque()
        self._callbacks: deque[_Callback] = deque()
        runner = None if repeats is None else core.Runner(repeats, stamp, self._collectives, self._callbacks)
        self.runner, recorder.counts = runner, runner or recorder.counts
        self._turn = runner or threading.Lock()
        self._running_in = 0  # The thread that is inside a collective.
        self._worker_with_turn = 0
        self._callback_place = 0
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake: Callable[[], None] = runner.ring if runner else functools.partial(bell.put, None)
        self._sleep: Callable[[], None] = runner.wait if runner else bell.get
        self._worker = BackendThread(target=self._serve, name="rankup-worker", daemon=True)
        self._worker.start()

    def run_now(self, run: Callable[[], None], blocking: bool) -> bool:
        """Run a collective in this thread if its turn has come, and return whether it had."""
        if self._callback_place and self.is_calling_back():
            # Even an asynchronous one, since the worker is the thread that would wait for it.
            place = self._callback_place
            while self._collectives and self._collectives[0].place < place:
                self._run_collective()
            self._run(run)
            return True
        if not blocking or self._collectives or self._callbacks or signals.may_interrupt():
            return False
        if not self._turn.acquire(False):
            return False
        try:
            if self._has_job():
                return False
            self._run(run)
        finally:
            self._turn.release()
        return True

    def stop_repeating(self) -> None:
        if self.runner:
            self.runner.closed = True

    def enqueue(self, run: Callable[[], None], work: Work, entry: Entry) -> None:
        self._collectives.append(_Collective(next(self._places), run, work, entry))
        self._wake()
        self.advance(work.has_finished)

    def add_callback(self, is_due: Callable[[], bool], run: Callable[[], None]) -> None:
        """It must fall due through a collective or a callback that came before it."""
        self._callbacks.append(_Callback(next(self._places), is_due, run))
        self._wake()

    def advance(self, has_ended: Callable[[], bool]) -> None:
        """A callback that waits for something queued behind it must run that itself."""
        while self.is_calling_back() and not has_ended() and self._step():
            pass

    def is_calling_back(self) -> bool:
        return self._worker_with_turn == threading.get_ident() and not self._running_in

    @property
    def is_running(self) -> bool:
        in_runner = self._has_job() or (self._turn.locked() and not self._worker_with_turn)
        return bool(self._running_in) or in_runner

    def is_interrupted(self) -> bool:
        """Whether this thread is in the middle of a collective, which it cannot end from here."""
        return self._running_in == threading.get_ident()

    def close(self, patience: float | None) -> None:
        """Wait up to `patience` seconds for what is queued or running."""
        self.stop_repeating()
        self.closed = True
        self._wake()
        if threading.current_thread() is not self._worker and not self.is_interrupted():
            self._worker.join(patience)

    def _serve(self) -> None:
        closing = False
        while not closing:
            self._sleep()
            closing = self.closed
            if closing or self._collectives or self._callbacks or self._has_job():
                self._turn.acquire(True)
                self._worker_with_turn = threading.get_ident()
                try:
                    self._finish_job()
                    while self._step():
                        pass
                finally:
                    self._worker_with_turn = 0
                    self._turn.release()

    def _has_job(self) -> bool:
        return self.runner is not None and self.runner.job is not None

    def _finish_job(self) -> None:
        if self.runner and (job := self.runner.take()):
            run, work = self._rest_of(job)
            work.finish(self._failure_of(run))

    def _step(self) -> bool:
        # Look at the collectives first: a callback that was added before one of them is then seen too.
        has_collective = bool(self._collectives)
        if self._callbacks and self._callbacks[0].is_due():
            self._run_callback()
        elif has_collective:
            self._run_collective()
        else:
            return False
        return True

    def _run_callback(self) -> None:
        outer, self._callback_place = self._callback_place, self._callbacks[0].place
        try:
            self._callbacks.popleft().run()
        finally:
            self._callback_place = outer

    def _run_collective(self) -> None:
        collective = self._collectives[0]
        collective.number = self._recorder.counts.started + 1
        failure = self._failure_of(collective.run)
        self._collectives.popleft().work.finish(failure)

    def _failure_of(self, run: Callable[[], None]) -> Exception | None:
        try:
            self._run(run)
        except Exception as error:
            return error
        return None

    def _run(self, run: Callable[[], None]) -> None:
        try:
            self._running_in = threading.get_ident()
            run()
        finally:
            self._running_in = 0

    def _queued_entries(self, started: int) -> list[Entry]:
        """Those whose numbers are certain: a wrong one would look like a mismatch to a watcher."""
        if not self._collectives or not (collectives := self._collectives.copy()):
            return []
        places = [callback.place for callback in self._callbacks.copy()]
        limit = self._callback_place or min(places, default=collectives[-1].place + 1)
        return [each.entry for each in collectives if each.place < limit and not 0 < each.number <= started]
