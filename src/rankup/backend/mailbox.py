"""Send and recv: matches messages by source and tag, in the order they were posted.

A sender OFFERs a message. A small one travels in the offer. For a large one the receiver ACCEPTs once it
has a matching recv, and the DATA goes straight into its tensor. The send ends with the RECEIPT, so a size
or dtype that does not match raises on both sides.
"""

from __future__ import annotations

import functools
import itertools
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rankup.backend import signals
from rankup.backend.calls import describe
from rankup.backend.errors import GroupError, MismatchError, PeerTimeoutError
from rankup.backend.frames import MOST_PAYLOAD
from rankup.backend.health import Health
from rankup.backend.messenger import FrameKind, Messenger, PeerFrame
from rankup.backend.recorder import Recorder
from rankup.backend.staging import Staging, bytes_of, is_flat
from rankup.backend.work import Work

_ENVELOPE = struct.Struct("!q56s")  # The tag, and the count and dtype in words.
_MOST_INLINE = MOST_PAYLOAD - _ENVELOPE.size


@dataclass(eq=False, slots=True)
class _Request:
    """A send or recv of this rank. `peer` is None for a recv from any source that has no match yet."""

    name: str
    peer: int | None
    tag: int
    contents: str
    data: memoryview
    staging: Staging | None
    number: int
    work: Work


@dataclass(eq=False, slots=True)
class _Offer:
    peer: int
    number: int
    tag: int
    contents: str
    data: memoryview  # Empty if it is too large to come with the offer.


class Mailbox:
    def __init__(
        self, messenger: Messenger, health: Health, recorder: Recorder, rank: int, size: int, timeout: float
    ) -> None:
        self.timeout = timeout
        self._messenger = messenger
        self._health = health
        self._recorder = recorder
        self._rank = rank
        self._size = size
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[int, _Request] = {}
        self._unmatched: list[_Request] = []
        self._offers: list[_Offer] = []
        self._accepted: dict[tuple[int, int], _Request] = {}
        messenger.handlers[FrameKind.OFFER] = self._on_offer
        messenger.handlers[FrameKind.ACCEPT] = self._on_accept
        messenger.handlers[FrameKind.DATA] = self._on_data
        messenger.handlers[FrameKind.RECEIPT] = self._on_receipt
        messenger.place_for = self._place_for
        messenger.on_closed.append(lambda peer: self._end_orphans())
        health.on_fault.append(self._end_all)

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        return self._begin("send", tensor, peer, tag, self._post_send)

    def recv(self, tensor: torch.Tensor, peer: int | None, tag: int) -> Work:
        return self._begin("recv", tensor, peer, tag, self._post_recv)

    def _begin(
        self, name: str, tensor: torch.Tensor, peer: int | None, tag: int, post: Callable[[_Request], None]
    ) -> Work:
        self._health.check()
        if is_flat(tensor):
            staging, data = None, bytes_of(tensor)
        elif (staging := Staging([tensor])).has_data:
            data = staging.reads(tensor) if name == "send" else staging.writes(tensor)
        else:
            return Work([tensor], None)
        number, contents = next(self._numbers), describe(tensor.numel(), tensor.dtype)
        work = Work([tensor], functools.partial(self._block, number))
        request = _Request(name, peer, tag, contents, data, staging, number, work)
        self._recorder.message_posted(number, name, tensor, peer)
        self._open[number] = request
        # Posting takes locks, which a signal handler's own message would wait for.
        if self._messenger.multiplexer.calls or signals.may_interrupt():
            self._messenger.multiplexer.call_soon(functools.partial(post, request))
        else:
            post(request)
        return work

    def _post_send(self, request: _Request) -> None:
        assert request.peer is not None
        if request.peer == self._rank:
            self._offer(_Offer(request.peer, request.number, request.tag, request.contents, request.data))
        else:
            envelope = _ENVELOPE.pack(request.tag, request.contents.encode())
            payload = envelope + request.data if len(request.data) <= _MOST_INLINE else envelope
            self._messenger.post(request.peer, FrameKind.OFFER, request.number, payload)
        self._end_orphans()

    def _post_recv(self, request: _Request) -> None:
        if request.peer is not None and request.peer != self._rank:
            self._messenger.reach(request.peer)
        with self._lock:
            for match in self._offers:
                if _matches(request, match):
                    self._offers.remove(match)
                    request.peer, offer = match.peer, match
                    break
            else:
                self._unmatched.append(request)
                offer = None
        if offer:
            self._take(request, offer)
        self._end_orphans()

    def _offer(self, offer: _Offer) -> None:
        with self._lock:
            for request in self._unmatched:
                if _matches(request, offer):
                    self._unmatched.remove(request)
                    request.peer = offer.peer
                    break
            else:
                self._offers.append(offer)
                return
        self._take(request, offer)

    def _take(self, request: _Request, offer: _Offer) -> None:
        health = self._health
        if offer.contents != request.contents:
            health.fail(
                MismatchError(
                    f"rankup: ranks disagree on a message with tag {offer.tag} in group {health.group}: "
                    f"{health.names([offer.peer])} called send({offer.contents}); "
                    f"{health.names([self._rank])} called recv({request.contents})"
                )
            )
        elif len(offer.data) == len(request.data):
            request.data[:] = offer.data
            self._deliver(request, offer.peer, offer.number)
        else:
            self._accepted[offer.peer, offer.number] = request
            self._messenger.post(offer.peer, FrameKind.ACCEPT, offer.number)

    def _deliver(self, request: _Request, peer: int, number: int) -> None:
        if peer == self._rank:
            self._end(number)
        else:
            self._messenger.post(peer, FrameKind.RECEIPT, number)
        request.work.source = peer
        try:
            if request.staging:
                request.staging.finish()
        except RuntimeError as error:
            self._end(request.number, error)
        else:
            self._end(request.number)

    def _end(self, number: int, error: Exception | None = None) -> None:
        with self._lock:
            request = self._open.pop(number, None)
            if error and request in self._unmatched:
                self._unmatched.remove(request)
        if request:
            if error is None:
                self._recorder.message_ended(number)
            request.work.finish(error)

    def _end_all(self, fault: GroupError) -> None:
        for number in list(self._open):
            self._end(number, self._health.fail(fault))

    def _end_orphans(self) -> None:
        """End the requests that nobody is left to complete."""
        health = self._health
        if health.fault:
            self._end_all(health.fault)
        if not health.gone:
            return
        gone = list(health.gone)
        dead = [peer for peer in gone if peer not in health.goodbyes]
        for request in list(self._open.values()):
            if request.peer is None:
                lost = dead or (gone if len(gone) == self._size - 1 else [])
            else:
                lost = [request.peer] if request.peer in gone else []
            if lost:
                error = health.lost(lost[0], self._describe(request))
                # After an orderly exit, the others can still talk among themselves.
                self._end(request.number, health.fail(error) if lost[0] in dead else error)

    def _block(self, number: int, work: Work, seconds: float | None) -> None:
        seconds = seconds or self.timeout
        deadline = time.monotonic() + seconds
        if not signals.may_interrupt():
            self._messenger.multiplexer.attend(work.has_finished, deadline)
        if work.has_finished() or work.sleep(max(deadline - time.monotonic(), 0)):
            return
        if request := self._open.get(number):
            others = [peer for peer in range(self._size) if peer != self._rank]
            awaited = self._health.names(others if request.peer is None else [request.peer])
            raise self._health.fail(
                PeerTimeoutError(
                    f"rankup: timed out after {seconds:g} s in {self._describe(request)}: "
                    f"{awaited} did not call {'recv' if request.name == 'send' else 'send'}"
                    + (f" with tag {request.tag}" if request.tag else "")
                )
            )
        # It is ending at this moment, unless the thread that was at it got interrupted.
        while not work.sleep(seconds):
            self._health.check()

    def _describe(self, request: _Request) -> str:
        return f"{request.name}({request.contents}) in group {self._health.group}"

    def _sent_to(self, frame: PeerFrame) -> _Request | None:
        request = self._open.get(frame.number)
        return request if request and (request.name, request.peer) == ("send", frame.peer) else None

    def _on_offer(self, frame: PeerFrame) -> None:
        tag, contents = _ENVELOPE.unpack_from(frame.payload)
        data = frame.payload[_ENVELOPE.size :]
        self._offer(_Offer(frame.peer, frame.number, tag, contents.rstrip(b"\0").decode(), data))

    def _on_accept(self, frame: PeerFrame) -> None:
        if request := self._sent_to(frame):
            self._messenger.post(frame.peer, FrameKind.DATA, frame.number, request.data)

    def _place_for(self, peer: int, number: int) -> memoryview | None:
        request = self._accepted.get((peer, number))
        return request.data if request else None

    def _on_data(self, frame: PeerFrame) -> None:
        self._deliver(self._accepted.pop((frame.peer, frame.number)), frame.peer, frame.number)

    def _on_receipt(self, frame: PeerFrame) -> None:
        if self._sent_to(frame):
            self._end(frame.number)


def _matches(request: _Request, offer: _Offer) -> bool:
    return request.tag == offer.tag and request.peer in (None, offer.peer)
