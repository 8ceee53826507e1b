"""Send and recv. The engine matches messages by source and tag, in the order of posting, and moves them.

Here is the rest: tensors that have to be copied, deadlines, and the words for what goes wrong.
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from rankup.backend.calls import describe, timeout_of
from rankup.backend.dynamo import never_compiled
from rankup.backend.errors import AbortedError, GroupError, MismatchError, PeerTimeoutError
from rankup.backend.frames import ANY_SOURCE, MISMATCHED, FrameKind
from rankup.backend.health import Health
from rankup.backend.matching import PythonRequest
from rankup.backend.messenger import Messenger, PeerFrame
from rankup.backend.native import core
from rankup.backend.recorder import Recorder
from rankup.backend.staging import DTYPE_CODES, Staging
from rankup.backend.work import MUST_PIN, Handle, Work

_WATCH_SECONDS = 1.0
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


@never_compiled
class Message(Handle):
    """The handle of a send or recv. Its state is in the engine's request."""

    __slots__ = ("_mailbox", "_outputs", "_request")

    def __init__(self, request: core.Request | PythonRequest, tensor: torch.Tensor, mailbox: Mailbox) -> None:
        dist.Work.__init__(self)
        self._request, self._outputs, self._mailbox = request, [tensor], mailbox
        if MUST_PIN:
            self._pin()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._request.attend():
            self._mailbox.await_end(self._request, timeout_of(None, timeout))
        if MUST_PIN:
            self._unpin()
        return True

    def has_finished(self) -> bool:
        return self._request.has_ended

    def exception(self) -> BaseException | None:
        return self._mailbox.error_of(self._request) if self._request.has_ended else None

    def source_rank(self) -> int:
        return self._request.peer if self._request.is_done and not self._request.sending else -1

    def when_done(self, callback: Callable[[], None]) -> None:
        self._unpin()
        if not self._request.watch(callback):
            callback()


class Mailbox:
    def __init__(
        self, messenger: Messenger, health: Health, recorder: Recorder, rank: int, size: int, timeout: float
    ) -> None:
        self.timeout = timeout
        self._messenger = messenger
        self._engine, self._slot = messenger.multiplexer.engine, messenger.slot
        self._health = health
        self._recorder = recorder
        self._rank = rank
        self._size = size
        self._reached = {rank, ANY_SOURCE}
        messenger.handlers[FrameKind.MISMATCH] = self._on_mismatch
        messenger.on_closed.append(lambda peer: self._end_orphans())
        health.on_fault.append(self._end_all)

    def post(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> Handle:
        health = self._health
        if health.fault is not None:
            health.check()
        request = self._engine.post(self._slot, sending, peer, tag, tensor)
        if request is None:
            return self._post_a_copy(sending, tensor, peer, tag)
        self._recorder.message_posted(request, tensor, peer)
        if peer not in self._reached:
            self._reached.add(peer)
            # Dialling takes locks, which a signal handler's own message would wait for.
            self._messenger.multiplexer.call_soon(functools.partial(self._messenger.reach, peer))
        if health.fault is not None or (health.gone and (peer == ANY_SOURCE or peer in health.gone)):
            self._messenger.multiplexer.call_soon(self._end_orphans)
        return Message(request, tensor, self)

    def await_end(self, request: core.Request | PythonRequest, seconds: float | None) -> None:
        seconds = seconds or self.timeout
        deadline = time.monotonic() + seconds
        while not request.sleep(min(max(deadline - time.monotonic(), 0), _WATCH_SECONDS)):
            if fault := self._health.fault:
                request.cancel(fault)
                self._health.check()
            if time.monotonic() >= deadline:
                request.cancel(error := self._health.fail(self._timeout(request, seconds)))
                raise copy.copy(error)
        if failure := self.error_of(request):
            raise failure

    def error_of(self, request: core.Request | PythonRequest) -> BaseException | None:
        """Of one that has ended. A fresh one each time: an exception collects the frames that it passes."""
        if request.is_done:
            return None
        health = self._health
        return copy.copy(
            request.error or health.fault or AbortedError(f"rankup: group {health.group} is closed")
        )

    def _post_a_copy(self, sending: bool, tensor: torch.Tensor, peer: int, tag: int) -> Handle:
        staging = Staging([tensor])
        if not staging.has_data:
            return Work([tensor], None)
        message = self.post(sending, staging.copy(tensor, read=sending, write=not sending), peer, tag)

        def block(work: Work, seconds: float | None) -> None:
            message.wait(timedelta(seconds=seconds or 0))
            while not work.sleep(_WATCH_SECONDS):
                self._health.check()

        def finish() -> None:
            work.source, error = message.source_rank(), message.exception()
            try:
                if error is None:
                    staging.finish()
            except RuntimeError as failure:
                error = failure
            work.finish(error)

        work = Work([tensor], block)
        message.when_done(finish)
        return work

    def _end_all(self, fault: GroupError) -> None:
        for request in self._engine.open_requests(self._slot):
            request.cancel(fault)

    def _end_orphans(self) -> None:
        """End the requests that nobody is left to complete."""
        health = self._health
        if health.fault:
            self._end_all(health.fault)
        gone = list(health.gone)
        dead = [peer for peer in gone if peer not in health.goodbyes]
        for request in self._engine.open_requests(self._slot):
            if request.peer == ANY_SOURCE:
                lost = dead or (gone if len(gone) == self._size - 1 else [])
            else:
                lost = [request.peer] if request.peer in gone else []
            if lost:
                error = health.lost(lost[0], self._describe(request))
                # After an orderly exit, the others can still talk among themselves.
                request.cancel(health.fail(error) if lost[0] in dead else error)

    def _timeout(self, request: core.Request | PythonRequest, seconds: float) -> PeerTimeoutError:
        others = [peer for peer in range(self._size) if peer != self._rank]
        awaited = self._health.names(others if request.peer == ANY_SOURCE else [request.peer])
        return PeerTimeoutError(
            f"rankup: timed out after {seconds:g} s in {self._describe(request)}: "
            f"{awaited} did not call {'recv' if request.sending else 'send'}"
            + (f" with tag {request.tag}" if request.tag else "")
        )

    def _describe(self, request: core.Request | PythonRequest) -> str:
        name = "send" if request.sending else "recv"
        return f"{name}({_contents(request.dtype, request.size)}) in group {self._health.group}"

    def _on_mismatch(self, frame: PeerFrame) -> None:
        health, both = self._health, MISMATCHED.unpack(frame.payload)
        health.fail(
            MismatchError(
                f"rankup: ranks disagree on a message with tag {frame.number} in group {health.group}: "
                f"{health.names([frame.peer])} called send({_contents(*both[:2])}); "
                f"{health.names([self._rank])} called recv({_contents(*both[2:])})"
            )
        )


def _contents(code: int, size: int) -> str:
    dtype = _DTYPES.get(code)
    return (
        describe(size // dtype.itemsize, dtype) if dtype else f"{size} bytes of a dtype that this torch lacks"
    )
