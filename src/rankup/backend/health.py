"""Knows who is alive and where each rank stands, and puts a failure into words.

The first failure is final. Whoever finds it tells its neighbours, and they tell theirs, so every rank raises
the same error, even one that was waiting for somebody else. In a large group all news travels that way, along
the tree.
"""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from rankup.backend import errors
from rankup.backend.bootstrap.rendezvous import RankEndpoint
from rankup.backend.calls import CallSignature
from rankup.backend.errors import AbortedError, GroupError, MismatchError, PeerLostError, PeerTimeoutError
from rankup.backend.frames import MOST_PAYLOAD, FrameKind
from rankup.backend.messenger import Messenger, PeerFrame
from rankup.backend.recorder import Recorder
from rankup.backend.topology import Topology
from rankup.phrases import name_numbers

_ANSWER_SECONDS, _ANSWER_SECONDS_PER_RANK = 3.0, 0.02
_STRAGGLER_SECONDS = 5.0
_REASON_SECONDS = 1.0
# A rank that ends without a word may have done its part, with the rest of the opening still on its way.
_GRACE_SECONDS = 1.0
_MOST_CALLS_NAMED = 8
_MOST_CALL_TEXT = 2000
_STATUS = struct.Struct("!Iq")  # A rank, and the number of its latest collective. The call follows, in words.
_COMPLETED = struct.Struct("!q")


class Health:
    def __init__(
        self, messenger: Messenger, endpoints: Sequence[RankEndpoint], topology: Topology, recorder: Recorder
    ) -> None:
        self.group = recorder.name
        self._recorder = recorder
        self.fault: GroupError | None = None
        self.on_fault: list[Callable[[GroupError], None]] = []
        self.gone: dict[int, float] = {}  # When each peer's link ended.
        self.goodbyes = messenger.goodbyes
        self._messenger = messenger
        self._endpoints = endpoints
        self._topology = topology
        self._rank = topology.rank
        self._census_number = 0
        self._statuses: dict[int, tuple[int, int, str]] = {}  # The census that each answered, and how.
        self._announced: set[int] = set()
        self._changed = threading.Condition()
        messenger.handlers[FrameKind.STATUS] = self._on_status
        messenger.handlers[FrameKind.FAULT] = self._on_fault
        messenger.handlers[FrameKind.GONE] = self._on_gone
        messenger.on_closed.append(self._on_closed)

    @property
    def entered(self) -> tuple[int, CallSignature]:
        """The latest collective, with its number."""
        return self._recorder.latest

    def fail(self, error: GroupError, tell: bool = True) -> GroupError:
        """Record a failure unless there is one already, and return the group's failure for raising."""
        with self._changed:
            first = self.fault is None
            fault = self.fault = self.fault or error
            self._changed.notify_all()
        if first:
            if tell:
                report = f"{type(error).__name__} {error}".encode()[:MOST_PAYLOAD]
                self._tell(FrameKind.FAULT, 0, report)
            for callback in self.on_fault:
                callback(fault)
        # A fresh one each time: an exception collects the frames that it passes, and their tensors.
        return type(fault)(*fault.args)

    def check(self) -> None:
        if self.fault is not None:
            raise self.fail(self.fault)

    def disown(self) -> None:
        """In a forked child, where another thread may have held the lock."""
        self._changed = threading.Condition()
        self.fault = AbortedError(
            f"rankup: group {self.group} belongs to the process that this one was forked from"
        )

    def names(self, peers: Iterable[int]) -> str:
        return name_numbers("rank", (self._endpoints[peer].rank for peer in peers))

    def collective(self, number: int, call: CallSignature) -> str:
        return f"{call.text[:_MOST_CALL_TEXT]}, collective {number} of group {self.group}"

    def lost_peer(self, number: int) -> int | None:
        """A peer that is gone, and cannot have done its part of this collective."""
        now = time.monotonic()
        for peer, since in list(self.gone.items()):
            if self.goodbyes[peer] < number if peer in self.goodbyes else now - since > _GRACE_SECONDS:
                return peer
        return None

    def lost(self, peer: int, what: str) -> PeerLostError:
        end = self._endpoints[peer]
        verb = "left" if peer in self.goodbyes else "died"
        return PeerLostError(
            f"rankup: rank {end.rank} ({end.host}, pid {end.pid}) {verb} before the end of {what}"
        )

    def await_reason(self, peer: int) -> None:
        """A peer whose collectives link has ended may have told why on the other."""
        with self._changed:
            self._changed.wait_for(lambda: self.fault or peer in self.gone, _REASON_SECONDS)

    def mismatch(self) -> MismatchError:
        """Ask every rank what it called."""
        number, _ = self.entered
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while True:
            statuses = self._census()
            absent = [peer for peer in range(len(self._endpoints)) if statuses.get(peer, (0,))[0] != number]
            if self.fault or set(absent) <= self.gone.keys() or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        callers: dict[str, list[int]] = {}
        for peer, (entered, text) in sorted(statuses.items()):
            if entered == number:
                callers.setdefault(text, []).append(peer)
        ranked = sorted(callers.items(), key=lambda item: -len(item[1]))
        parts = [f"{self.names(peers)} called {text}" for text, peers in ranked[:_MOST_CALLS_NAMED]]
        if others := [peer for _, peers in ranked[_MOST_CALLS_NAMED:] for peer in peers]:
            parts.append(f"{self.names(others)} made other calls")
        if absent := self._within_reach(absent, statuses):
            parts.append(f"{self.names(absent)} had not called it")
        return MismatchError(
            f"rankup: ranks disagree on collective {number} of group {self.group}: " + "; ".join(parts)
        )

    def timeout(
        self, seconds: float, number: int, call: CallSignature, awaited: Sequence[int]
    ) -> PeerTimeoutError:
        """Ask every rank how far it is. `awaited` are the peers that this one is waiting for directly."""
        statuses = self._census()
        silent = self._within_reach(set(range(len(self._endpoints))) - statuses.keys(), statuses)
        del statuses[self._rank]
        behind = [peer for peer, (entered, _) in statuses.items() if entered < number]
        parts = []
        if behind:
            parts.append(f"{self.names(behind)} did not call it")
        if silent:
            parts.append(f"{self.names(silent)} did not answer")
        reason = "; ".join(parts) or f"{self.names(awaited or statuses)} called it, but no data moves"
        return PeerTimeoutError(
            f"rankup: timed out after {seconds:g} s in {self.collective(number, call)}: {reason}"
        )

    def _within_reach(self, peers: Iterable[int], statuses: dict[int, tuple[int, str]]) -> list[int]:
        """A rank behind a silent one never got the question, and is not to blame."""
        return [
            peer for peer in peers if peer in statuses or self._topology.step(peer, self._rank) in statuses
        ]

    def _tell(
        self, kind: FrameKind, number: int, payload: bytes | memoryview, source: int | None = None
    ) -> None:
        for peer in self._topology.neighbours:
            if peer != source:
                self._messenger.post(peer, kind, number, payload)

    def _pass_on(self, kind: FrameKind, frame: PeerFrame) -> None:
        if not self._topology.is_small:
            self._tell(kind, frame.number, frame.payload, source=frame.peer)

    def _census(self) -> dict[int, tuple[int, str]]:
        """Every rank tells all the others, so ranks that ask at the same time share one census."""
        census = self._census_number + 1
        self._answer(census)

        def all_have_answered() -> bool:
            statuses = self._statuses
            return all(peer in self.gone or statuses.get(peer, (0,))[0] >= census for peer in everyone)

        everyone = range(len(self._endpoints))
        patience = _ANSWER_SECONDS + _ANSWER_SECONDS_PER_RANK * len(everyone)
        with self._changed:
            self._changed.wait_for(lambda: self.fault or all_have_answered(), patience)
            return {peer: status[1:] for peer, status in self._statuses.items() if status[0] >= census}

    def _answer(self, census: int) -> None:
        with self._changed:
            if census <= self._census_number:
                return
            number, call = self.entered
            text = call.text[:_MOST_CALL_TEXT]
            self._census_number, self._statuses[self._rank] = census, (census, number, text)
        self._tell(FrameKind.STATUS, census, _STATUS.pack(self._rank, number) + text.encode())

    def _on_status(self, frame: PeerFrame) -> None:
        peer, number = _STATUS.unpack_from(frame.payload)
        self._require_peer(peer)
        self._answer(frame.number)
        status = frame.number, number, str(frame.payload[_STATUS.size :], "utf-8", "replace")
        with self._changed:
            self._statuses[peer] = max(status, self._statuses.get(peer, status))
            self._changed.notify_all()
        self._pass_on(FrameKind.STATUS, frame)

    def _on_fault(self, frame: PeerFrame) -> None:
        kind, _, message = str(frame.payload, "utf-8", "replace").partition(" ")
        # Pass it on, or a third rank could see this one leave before the finder's word reaches it.
        self.fail(errors.rebuild(kind, message))

    def _on_gone(self, frame: PeerFrame) -> None:
        peer = frame.number
        self._require_peer(peer)
        if peer not in self._announced:
            self._announced.add(peer)
            self._pass_on(FrameKind.GONE, frame)
        # A connection of our own will show its end, and after whatever the peer sent before.
        if not self._messenger.is_connected(peer):
            if frame.payload:
                (self.goodbyes[peer],) = _COMPLETED.unpack(frame.payload)
            self._messenger.close_peer(peer)

    def _on_closed(self, peer: int) -> None:
        with self._changed:
            self.gone[peer] = time.monotonic()
            self._changed.notify_all()
        if not self._topology.is_small and peer not in self._announced:
            self._announced.add(peer)
            self._tell(
                FrameKind.GONE, peer, _COMPLETED.pack(self.goodbyes[peer]) if peer in self.goodbyes else b""
            )

    def _require_peer(self, peer: int) -> None:
        if not 0 <= peer < len(self._endpoints):
            raise ValueError("no such rank")
