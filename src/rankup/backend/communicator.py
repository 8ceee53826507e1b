"""Runs a group's collectives one at a time, in the order of the calls.

A blocking call runs in the caller's thread when nothing is queued, which saves two thread switches. Any
other goes to a worker thread. The copies, the arithmetic and the waiting of a large collective release the
GIL between them, so the worker and the caller's computation overlap.

A future's callbacks run in the worker, and a collective that they call goes ahead of the queue. It then has
the same place in the order whether or not the future had ended when the callback was added: DDP's PowerSGD
hook relies on that.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch._C._distributed_c10d import Store
from torch.autograd import profiler

from rankup.backend.algorithms.opening import Disagreement
from rankup.backend.algorithms.team import Team
from rankup.backend.bootstrap.join import join
from rankup.backend.errors import AbortedError, GroupError
from rankup.backend.health import Health
from rankup.backend.mailbox import Mailbox
from rankup.backend.messenger import Kind, Messenger
from rankup.backend.operations import Operation
from rankup.backend.recorder import Recorder
from rankup.backend.settings import Settings, log
from rankup.backend.staging import Staging
from rankup.backend.transport.link import LinkClosed
from rankup.backend.work import Work

_living: weakref.WeakSet[Communicator] = weakref.WeakSet()


class _Queued(NamedTuple):
    operation: Operation
    staging: Staging
    timeout: float | None
    work: Work


class Communicator:
    def __init__(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: float) -> None:
        settings = Settings.from_environment()
        connections = join(store, rank, ranks, name, timeout, settings)
        self.recorder = Recorder(name, rank, ranks)
        self._messenger = Messenger(connections.messages)
        self._health = Health(self._messenger, connections.cards, rank, name)
        self.mailbox = Mailbox(self._messenger, self._health, self.recorder, rank, len(ranks), timeout)
        self._team = Team(rank, connections.collectives, connections.leaders, self._watch)
        self._global_rank = ranks[rank]
        self._timeout = self._current_timeout = timeout
        self._logged: set[tuple[str, str]] | None = set() if settings.debug else None

        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[_Queued] = deque()
        self._running = False
        self._closed = False
        self._worker: threading.Thread | None = None

        _living.add(self)
        self._messenger.start()
        if settings.debug:
            for peer, link in connections.collectives.items():
                log(
                    ranks[rank],
                    name,
                    f"rank {ranks[peer]} on {connections.cards[peer].host} via {link.description}",
                )

    def set_timeout(self, seconds: float) -> None:
        self._timeout = self.mailbox.timeout = seconds

    def submit(self, operation: Operation, blocking: bool, timeout: float | None) -> Work:
        inputs, outputs = operation.inputs, operation.outputs
        staging = Staging(inputs if inputs is outputs else (*inputs, *outputs), operation.sparse)
        self._health.check()
        if self._in_worker():
            self._run(operation, staging, timeout)
            return Work(outputs, None)
        with self._lock:
            if not blocking or self._running or self._queue:
                return self._enqueue(_Queued(operation, staging, timeout, Work(outputs, self._block)))
            self._running = True
        try:
            self._run(operation, staging, timeout)
        finally:
            self._end_turn()
        return Work(outputs, None)

    def close(self, patience: float | None) -> None:
        """Give the queued collectives `patience` seconds to end, then leave the group."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
        worker = None if self._in_worker() else self._worker
        if worker:
            worker.join(patience)
        self._health.fail(AbortedError(f"rankup: group {self._health.group} is closed"), tell=False)
        if worker:
            worker.join(1.0)
        with self._lock:
            self._changed.wait_for(lambda: not self._running, 1.0)
        self._messenger.post_to_all(Kind.GOODBYE, self.recorder.completed)
        self._messenger.stop()
        for link in self._team.links.values():
            link.close()
        self.recorder.close()

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide the parent's death from its peers."""
        self._lock = threading.Lock()
        self._closed = True
        self._health.disown()
        self._messenger.close_sockets()
        for link in self._team.links.values():
            link.close()
        self.recorder.close()

    def _in_worker(self) -> bool:
        return self._worker is not None and self._worker.ident == threading.get_ident()

    def _enqueue(self, queued: _Queued) -> Work:
        if self._closed:
            raise AbortedError(f"rankup: group {self._health.group} is closed")
        self.recorder.collective_queued(queued.operation.call, queued.operation.inputs)
        self._queue.append(queued)
        self._changed.notify_all()
        if self._worker is None:
            self._worker = threading.Thread(target=self._serve, name="rankup-worker", daemon=True)
            self._worker.start()
        return queued.work

    def _serve(self) -> None:
        while True:
            with self._lock:
                self._changed.wait_for(lambda: not self._running if self._queue else self._closed)
                if not self._queue:
                    return
                self._running = True
            self._run_queued()
            self._end_turn()

    def _end_turn(self) -> None:
        with self._lock:
            self._running = False
            if self._queue or self._closed:
                self._changed.notify_all()

    def _run_queued(self) -> None:
        operation, staging, timeout, work = self._queue.popleft()
        self.recorder.collective_dequeued()
        try:
            self._run(operation, staging, timeout)
        except Exception as error:
            work.finish(error)
        else:
            work.finish()

    def _run(self, operation: Operation, staging: Staging, timeout: float | None) -> None:
        team, health, call = self._team, self._health, operation.call
        number = self.recorder.collective_started(call, operation.inputs)
        try:
            health.check()
            health.entered = number, call
            self._current_timeout = timeout or self._timeout
            team.digest, team.agreed = call.digest, False
            # An overflow to infinity is routine under loss scaling, and no cause for NumPy's warning.
            with np.errstate(all="ignore"):
                if profiler._is_profiler_enabled:
                    with torch.profiler.record_function(f"rankup:{call.name}"):
                        algorithm = operation.run(team, staging)
                else:
                    algorithm = operation.run(team, staging)
            staging.finish()
            self.recorder.completed = number
        except Disagreement:
            raise health.fail(health.mismatch()) from None
        except LinkClosed as closed:
            health.await_last_words(closed.peer)
            raise health.fail(health.lost(closed.peer, health.collective(number, call))) from None
        except GroupError as error:
            raise health.fail(error) from None
        except BaseException as error:
            what, reason = health.collective(number, call), f"{type(error).__name__}: {error}".rstrip(": ")
            health.fail(AbortedError(f"rankup: rank {self._global_rank} abandoned {what}: {reason}"))
            raise
        if self._logged is not None and (call.text, algorithm) not in self._logged:
            self._logged.add((call.text, algorithm))
            log(self._global_rank, health.group, f"{call.text} uses {algorithm}")

    def _watch(self, idle: float, awaited: list[int]) -> None:
        health = self._health
        health.check()
        number, call = health.entered
        # After the opening, whoever needs a lost rank's data will notice, and tell the rest.
        if not self._team.agreed and (peer := health.deserter(number)) is not None:
            raise health.lost(peer, health.collective(number, call))
        if idle > self._current_timeout:
            raise health.timeout(self._current_timeout, number, call, awaited)

    def _block(self, work: Work, seconds: float | None) -> None:
        # A callback may wait for a collective that is queued behind its own.
        while self._in_worker() and not work.is_completed():
            self._run_queued()
        if not work.sleep(seconds) and seconds:
            # Only the caller's patience has run out: the collective goes on.
            raise self._health.timeout(seconds, *self._health.entered, ())


def _disown_all() -> None:
    for communicator in list(_living):
        communicator.disown()


os.register_at_fork(after_in_child=_disown_all)
