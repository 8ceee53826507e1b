"""One rank's side of a group: its links and threads, and the life of each collective from call to end."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch._C._distributed_c10d import Store

from rankup.backend.algorithms.opening import Disagreement
from rankup.backend.algorithms.team import Team
from rankup.backend.bootstrap.join import join
from rankup.backend.errors import AbortedError, GroupError, PeerTimeoutError
from rankup.backend.health import Health
from rankup.backend.mailbox import Mailbox
from rankup.backend.messenger import Kind, Messenger
from rankup.backend.operations import Operation
from rankup.backend.recorder import Recorder, queued_entry
from rankup.backend.scheduler import Scheduler
from rankup.backend.settings import Settings, log
from rankup.backend.staging import Staging
from rankup.backend.transport.link import LinkClosed
from rankup.backend.work import Work

_WATCH_SECONDS = 1.0

_living: weakref.WeakSet[Communicator] = weakref.WeakSet()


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
        self.timeout = self._current_timeout = timeout
        self._logged: set[tuple[str, str]] | None = set() if settings.debug else None

        self.gpus: set[torch.device] = set()  # Those that its collectives have used.
        self._scheduler = Scheduler(self.recorder)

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
        self.timeout = self.mailbox.timeout = seconds

    @property
    def closed(self) -> bool:
        return self._scheduler.closed

    def submit(self, operation: Operation, blocking: bool, timeout: float | None) -> Work:
        inputs, outputs, scheduler = operation.inputs, operation.outputs, self._scheduler
        staging = Staging(inputs if inputs is outputs else (*inputs, *outputs), operation.sparse)
        if not staging.has_data:
            return Work(outputs, None, scheduler)
        self._health.check()
        run = functools.partial(self._run, operation, staging, timeout)
        if scheduler.run_now(run, blocking):
            return Work(outputs, None, scheduler)
        work = Work(outputs, self._block, scheduler)
        if scheduler.closed:
            raise self._closed_error()
        scheduler.enqueue(run, work, queued_entry(operation.call, inputs))
        if blocking:
            work.wait()
        return work

    def close(self, patience: float | None) -> None:
        """Give the queued collectives `patience` seconds to end, then leave the group."""
        if self.closed:
            return
        self._scheduler.close(patience)
        self._health.fail(self._closed_error(), tell=False)
        self._scheduler.close(2.0)  # Whatever still runs sees the failure, and ends.
        self._messenger.post_to_all(Kind.GOODBYE, self.recorder.completed)
        self._messenger.stop()
        for link in self._team.links.values():
            link.close()
        self.recorder.close()

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide the parent's death from its peers."""
        self._scheduler.closed = True
        self._health.disown()
        self._messenger.close_sockets()
        for link in self._team.links.values():
            link.close()
        self.recorder.close()

    def _closed_error(self) -> AbortedError:
        return AbortedError(f"rankup: group {self._health.group} is closed")

    def _run(self, operation: Operation, staging: Staging, timeout: float | None) -> None:
        team, health, call = self._team, self._health, operation.call
        number = self.recorder.collective_started(call, operation.inputs)
        try:
            health.check()
            health.entered = number, call
            self._current_timeout = timeout or self.timeout
            team.stamp, team.agreed = call.stamp(number), False
            if staging.devices:
                self.gpus.update(staging.devices)
            # An overflow to infinity is routine under loss scaling, and no cause for NumPy's warning.
            with np.errstate(all="ignore"):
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
        health, recorder = self._health, self.recorder
        self._scheduler.advance(work.is_completed)
        if self._scheduler.is_interrupted():
            raise AbortedError(
                f"rankup: rank {self._global_rank} cannot wait for a collective in a finalizer or signal "
                f"handler that has interrupted {health.collective(*health.entered)}"
            )
        if seconds:
            if not work.sleep(seconds):
                # Only the caller's patience has run out: the collective goes on.
                raise health.timeout(seconds, *health.entered, ())
            return
        # A collective that runs keeps its own deadline. Between two, only a callback can hold up the queue.
        completed, since = recorder.completed, time.monotonic()
        while not work.sleep(min(self.timeout, _WATCH_SECONDS)):
            if not self._scheduler.is_running:
                health.check()
            if self._scheduler.is_running or recorder.completed != completed:
                completed, since = recorder.completed, time.monotonic()
            elif time.monotonic() - since > self.timeout:
                raise health.fail(
                    PeerTimeoutError(
                        f"rankup: timed out after {self.timeout:g} s in group {health.group}: on rank "
                        f"{self._global_rank}, a future's callback has not returned"
                    )
                )


def _disown_all() -> None:
    for communicator in list(_living):
        communicator.disown()


os.register_at_fork(after_in_child=_disown_all)
