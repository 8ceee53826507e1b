"""One rank's side of a group: its links and threads, and the life of each collective from call to end."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch._C._distributed_c10d import Store

from rankup.backend.algorithms.context import GroupContext
from rankup.backend.algorithms.opening import agree
from rankup.backend.bootstrap.dialler import Dialler
from rankup.backend.bootstrap.join import join
from rankup.backend.calls import signature_of, timeout_of
from rankup.backend.errors import AbortedError, GroupError, PeerTimeoutError
from rankup.backend.health import Health
from rankup.backend.links import Links
from rankup.backend.mailbox import Mailbox
from rankup.backend.messenger import Messenger
from rankup.backend.multiplexer import Multiplexer
from rankup.backend.native import core
from rankup.backend.operations import Operation
from rankup.backend.recorder import Recorder, queued_entry
from rankup.backend.repeats import Fingerprint, Repeats
from rankup.backend.scheduler import Scheduler
from rankup.backend.settings import BackendSettings, log
from rankup.backend.shared import Shared
from rankup.backend.staging import Staging
from rankup.backend.topology import Topology
from rankup.backend.transport.exchange import Disagreement
from rankup.backend.transport.link import LinkClosed
from rankup.backend.work import Ended, Work

_WATCH_SECONDS = 1.0
# Once the address book is out, every rank is listening: a link that takes this long will not come.
_DIAL_SECONDS = 30.0

Called = tuple[str, tuple[Any, ...]]
"""The name of the method that torch called, with all its arguments."""

_multiplexer: Shared[Multiplexer] = Shared()
_dialler: Shared[Dialler] = Shared()
_living: weakref.WeakSet[Communicator] = weakref.WeakSet()


class Communicator:
    def __init__(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: float) -> None:
        settings = BackendSettings.from_environment()
        self.timeout = self._current_timeout = timeout
        self.gpus: set[torch.device] = set()  # Those that its collectives have used.
        self._global_rank = ranks[rank]
        self._logged: set[tuple[str, str]] | None = set() if settings.debug else None
        # What `close` undoes, and so does a start that fails. The dialler may go sooner.
        with contextlib.ExitStack() as stack:
            multiplexer = _multiplexer.acquire(lambda: Multiplexer(ranks[rank]))
            stack.callback(_multiplexer.release, multiplexer)
            self.recorder = Recorder(name, rank, ranks)
            stack.callback(self.recorder.close)
            connections = stack.enter_context(contextlib.ExitStack())
            messenger = Messenger(multiplexer)
            stack.callback(lambda: messenger.stop(self.recorder.counts.completed))
            dialling, dialler = stack.enter_context(contextlib.ExitStack()), None
            if len(ranks) > 1:
                dialler = _dialler.acquire(lambda: Dialler(multiplexer))
                dialling.callback(_dialler.release, dialler)

            book = join(store, rank, ranks, name, timeout, settings, multiplexer, messenger.slot, dialler)
            topology = Topology(rank, [endpoint.place for endpoint in book.endpoints])
            self._health = Health(messenger, book.endpoints, topology, self.recorder)
            self.mailbox = Mailbox(messenger, self._health, self.recorder, rank, len(ranks), timeout)
            self._links = Links(messenger, self._health, dialler, book, topology, settings)
            connections.callback(self._links.close)
            dialling.callback(self._links.stop_dialling)
            self._links.patience = min(timeout, _DIAL_SECONDS + len(ranks) / 10)
            messenger.start(book.endpoints, rank)
            self._connect(topology, book.uses_core)
            if topology.is_small:
                dialling.close()
            self._leave = stack.pop_all().close
        # A peer may be slow to answer a later dial, while another of its threads holds the interpreter.
        self._links.patience, self._links.watch = timeout, self._watch
        self._context = GroupContext(topology, self._links, self._watch, book.uses_core)
        self._repeats = Repeats(self._context)
        known = self._repeats.by_fingerprint if book.uses_core else None
        self._scheduler = scheduler = Scheduler(self.recorder, known, self._context.stamp, self._rest_of)
        self._health.on_fault.append(lambda fault: scheduler.stop_repeating())
        # The short way for a call that the core knows, on an idle group.
        self.repeat: Callable[[str, tuple[Any, ...]], core.Outcome] = (
            scheduler.runner.repeat if scheduler.runner else lambda name, args: None
        )
        # Nobody asks for the handle of a blocking call, to which NCCL gives none. Repeated ones share this.
        self.ended = Ended([], None, self._scheduler)
        if settings.debug and len(ranks) > 1:
            lacking = [peer for peer, endpoint in enumerate(book.endpoints) if not endpoint.has_core]
            path = (
                f"Python, for want of the C core on {self._health.names(lacking)}"
                if lacking
                else "the C core"
            )
            log(self._global_rank, name, f"collectives run in {path}")
        _living.add(self)

    def _connect(self, topology: Topology, uses_core: bool) -> None:
        """Link this rank to its first peers, and wait until every rank has."""
        health, links = self._health, self._links
        what, patience = f"the start of group {health.group}", 3 * links.patience

        def watch(idle: float, awaited: list[int]) -> None:
            health.check()
            if idle > patience:
                raise PeerTimeoutError(
                    f"rankup: timed out after {patience:g} s in {what}: "
                    f"{health.names(awaited)} did not answer"
                )

        peers = topology.first_peers()
        links.watch, context = watch, GroupContext(topology, links, watch, uses_core)
        context.begin(signature_of("start"), 0)
        try:
            for peer in peers:
                links.request(peer)
            for peer in peers:
                links[peer]
            agree(context)
            links.flush()
        except LinkClosed as closed:
            health.await_reason(closed.peer)
            raise health.fail(health.lost(closed.peer, what)) from None
        except GroupError as error:
            raise health.fail(error) from None

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self.mailbox.timeout = self._links.patience = seconds

    @property
    def closed(self) -> bool:
        return self._scheduler.closed

    def submit(
        self, operation: Operation, blocking: bool, timeout: float | None, called: Called | None = None
    ) -> Work:
        inputs, outputs, scheduler = operation.inputs, operation.outputs, self._scheduler
        staging = Staging(operation.tensors(), operation.sparse)
        if not staging.has_data:
            return Work(outputs, None, scheduler)
        self._health.check()
        fingerprint = core.fingerprint(*called) if called and scheduler.runner else None
        run = functools.partial(self._run, operation, staging, timeout, fingerprint)
        if scheduler.run_now(run, blocking):
            return Work(outputs, None, scheduler)
        work = Work(outputs, self._block, scheduler)
        if scheduler.closed:
            raise self._closed_error()
        scheduler.enqueue(run, work, queued_entry(operation.call, inputs))
        if blocking:
            work.wait()
        return work

    def handle_of(self, ended: bool, job: core.Job) -> Work:
        """For a repeated call that is asynchronous, or was left to the worker."""
        repeat, number, tensors, opts, _ = job
        if ended:
            return Work([tensors[place] for place in repeat.outputs], None, self._scheduler)
        assert self._scheduler.runner
        _, work = self._rest_of(job)
        work.ended_in_core = functools.partial(self._scheduler.runner.has_ended, number)
        if not getattr(opts, "asyncOp", True):
            work.wait()
        return work

    def _rest_of(self, job: core.Job) -> tuple[Callable[[], None], Work]:
        """Both the caller and the worker ask, in either order, and get the first handle that was made."""
        repeat, number, tensors, opts, handles = job
        if not handles:
            handles.append(Work([tensors[place] for place in repeat.outputs], self._block, self._scheduler))

        def run() -> None:
            self._current_timeout = timeout_of(opts) or self.timeout
            try:
                self._context.resume(repeat.schedule)
            except BaseException as error:
                self._fail(error)
            self.recorder.counts.completed = number

        return run, handles[0]

    def close(self, patience: float | None) -> None:
        """Give the queued collectives `patience` seconds to end, then leave the group."""
        if self.closed:
            return
        self._scheduler.close(patience)
        self._health.fail(self._closed_error(), tell=False)
        self._scheduler.close(2.0)  # Whatever still runs sees the failure, and ends.
        self._leave()
        self._repeats.clear()

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide the parent's death from its peers."""
        self._scheduler.stop_repeating()
        self._scheduler.closed = True
        self._health.disown()
        self._links.disown()
        self.recorder.close()

    def _closed_error(self) -> AbortedError:
        return AbortedError(f"rankup: group {self._health.group} is closed")

    def _run(
        self, operation: Operation, staging: Staging, timeout: float | None, fingerprint: Fingerprint | None
    ) -> None:
        context, health, call = self._context, self._health, operation.call
        number = self.recorder.collective_started(call, operation.inputs)
        try:
            health.check()
            self._current_timeout = timeout or self.timeout
            context.begin(call, number)
            if staging.devices:
                self.gpus.update(staging.devices)
            if not operation.sparse:
                staging.stage(
                    operation.inputs if operation.reads else (), operation.outputs if operation.writes else ()
                )
            # An overflow to infinity is routine under loss scaling, and no cause for NumPy's warning.
            with np.errstate(all="ignore"):
                algorithm = self._repeats.run(operation, staging, fingerprint)
                if operation.finish:
                    operation.finish(staging)
            if self._links.lanes:
                self._links.flush()
            staging.finish()
            self.recorder.counts.completed = number
        except BaseException as error:
            self._fail(error)
        if self._logged is not None and (call.text, algorithm) not in self._logged:
            self._logged.add((call.text, algorithm))
            log(self._global_rank, health.group, f"{call.text} uses {algorithm}")

    def _fail(self, error: BaseException) -> NoReturn:
        """End the group for an error in its latest collective."""
        # Before the turn is given up: another thread may have recorded the failure, and not yet told of it.
        self._scheduler.stop_repeating()
        health = self._health
        what = health.collective(*health.entered)
        if isinstance(error, Disagreement):
            raise health.fail(health.mismatch()) from None
        if isinstance(error, LinkClosed):
            health.await_reason(error.peer)
            raise health.fail(health.lost(error.peer, what)) from None
        if isinstance(error, GroupError):
            raise health.fail(error) from None
        reason = f"{type(error).__name__}: {error}".rstrip(": ")
        health.fail(AbortedError(f"rankup: rank {self._global_rank} abandoned {what}: {reason}"))
        raise error

    def _watch(self, idle: float, awaited: list[int]) -> None:
        health = self._health
        health.check()
        number, call = health.entered
        # After the opening, whoever needs a lost rank's data will notice, and tell the rest.
        if not self._context.agreed and (peer := health.lost_peer(number)) is not None:
            raise health.lost(peer, health.collective(number, call))
        if idle > self._current_timeout:
            raise health.timeout(self._current_timeout, number, call, awaited)

    def _block(self, work: Work, seconds: float | None) -> None:
        health, recorder = self._health, self.recorder
        self._scheduler.advance(work.has_finished)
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
        completed, since = recorder.counts.completed, time.monotonic()
        while not work.sleep(min(self.timeout, _WATCH_SECONDS)):
            if not self._scheduler.is_running:
                health.check()
            if self._scheduler.is_running or recorder.counts.completed != completed:
                completed, since = recorder.counts.completed, time.monotonic()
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
