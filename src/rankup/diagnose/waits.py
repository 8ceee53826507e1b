"""The wait-for graph: a waiting rank points to its unfinished operations, and those to the ranks they lack.

The members that wait in one collective share one `Wait`, so the graph grows with the ranks and not with
their pairs.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from rankup.diagnose import activity
from rankup.job.collectives import DEFAULT_GROUP, Collective, Group, Sequencer
from rankup.job.state import JobState, RankSnapshot

# A member can finish one of these before the others have begun it.
_ROOTED = {"broadcast", "reduce", "gather", "scatter", ""}


@dataclass(eq=False)
class Wait:
    """An operation that ranks wait in, and where its other members stand."""

    # Each waiting rank's own record of it.
    calls: dict[int, Collective]
    # Those that have not issued it, or cannot run it: they are stopped, dead, or behind an older operation.
    missing: list[int] = field(default_factory=list)
    # Those whose record cannot tell.
    unclear: list[int] = field(default_factory=list)
    # Those that have issued it and do not wait in it, and of these the ones known to have finished it.
    past: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    members_known: bool = True

    @property
    def call(self) -> Collective:
        return next(iter(self.calls.values()))

    @property
    def all_arrived(self) -> bool:
        return self.members_known and not self.missing and not self.unclear

    @property
    def over_for_others(self) -> bool:
        """Whether every member has done its part, and no more than half are left in it.

        A few can finish while the rest wait for one GPU or link among them.
        """
        others = len(self.past) + len(self.missing) + len(self.unclear)
        is_over = bool(self.finished) and (self.all_arrived or self.call.kind not in _ROOTED)
        return is_over and len(self.calls) <= others


class WaitGraph:
    def __init__(self, job: JobState, min_wait: float = 0.0) -> None:
        """A rank that has waited for less than `min_wait` seconds counts as being at work."""
        self.job = job
        # For each waiting rank, its unfinished operations and the call that its stack is in, or just one.
        self.pending: dict[int, tuple[Collective, ...]] = {}
        self.blocked_in: dict[int, str] = {}
        for rank, snapshot in job.ranks.items():
            if snapshot.state == "running" and (snapshot.waited is None or snapshot.waited >= min_wait):
                call = activity.blocked_in(snapshot.frames)
                # `attach` has watched it wait, or it is an engine's: neither has a record of the operation.
                watched = not job.live and snapshot.waited and snapshot.frames
                if not call and (
                    watched or (snapshot.is_an_engines and activity.synchronizes(snapshot.frames))
                ):
                    call = activity.result_awaited(snapshot.frames)
                if (pending := snapshot.pending or _presumably_pending(snapshot, call)) or call:
                    self.pending[rank], self.blocked_in[rank] = pending, call
        self.waits: list[Wait] = []
        # The wait that holds each rank up: that of its oldest operation, since a stream runs them in order.
        self.first: dict[int, Wait] = {}
        self._link()

    @property
    def vague(self) -> list[int]:
        """The ranks that wait for they know not whom."""
        return [rank for rank in self.pending if rank not in self.first or not self.first[rank].members_known]

    def sinks(self) -> set[int]:
        """The ranks that are waited for, and wait for nobody."""
        return {rank for wait in self.waits for rank in wait.missing if rank not in self.pending}

    def idle(self) -> set[int]:
        """Those that wait for no other. An engine's rank that awaits a request has launched its part."""
        done = {
            rank for rank, each in self.job.ranks.items() if each.is_an_engines and each.stance == "awaits"
        }
        return set(range(self.job.world_size)) - self.pending.keys() - done

    def is_at_work(self, rank: int) -> bool:
        on_gpu = any(each.on_gpu for each in self.pending[rank])
        return activity.is_at_work(self.job.ranks[rank].frames, on_gpu)

    def members(self, rank: int, call: Collective) -> Sequence[int]:
        """Empty if they are not known."""
        group = self.job.ranks[rank].groups.get(call.group)
        if group and group.spans:
            return group.members
        return range(self.job.world_size) if call.group == DEFAULT_GROUP else ()

    def _link(self) -> None:
        # Groups that one call split off can share a name, so their members tell them apart.
        waiting: defaultdict[tuple[Sequencer, Group | None], dict[int, Collective]] = defaultdict(dict)
        for rank, pending in self.pending.items():
            groups = self.job.ranks[rank].groups
            for call in pending:
                if call.point_to_point:
                    self._add(self._transfer(rank, call))
                else:
                    group = None if call.group == DEFAULT_GROUP else groups.get(call.group)
                    waiting[call.sequencer, group][rank] = call
        for calls in waiting.values():
            lowest = min(call.number for call in calls.values())
            oldest = {rank: call for rank, call in calls.items() if call.number == lowest or not lowest}
            self._add(self._collective(oldest, lowest))
            if ahead := {rank: call for rank, call in calls.items() if rank not in oldest}:
                self._add(Wait(ahead, missing=list(oldest)))

    def _add(self, wait: Wait) -> None:
        self.waits.append(wait)
        for rank, call in wait.calls.items():
            if call is self.pending[rank][0]:
                self.first[rank] = wait

    def _collective(self, calls: dict[int, Collective], number: int) -> Wait:
        some_rank, call = next(iter(calls.items()))
        members = self.members(some_rank, call)
        wait = Wait(calls, members_known=bool(members))
        for rank in members or self._users[call.sequencer]:
            member = self.job.ranks.get(rank)
            if rank in calls:
                if call.on_gpu and calls[rank] is not self.pending[rank][0]:
                    wait.missing.append(rank)
            elif member is None or member.state in ("stopped", "dead"):
                wait.missing.append(rank)
            elif number and (last := member.latest.get(call.sequencer)) and last.number >= number:
                wait.past.append(rank)
                if _has_finished(member, call):
                    wait.finished.append(rank)
            elif number and last and not last.number:
                wait.unclear.append(rank)
            else:
                (wait.missing if member.records(call.backend) else wait.unclear).append(rank)
        return wait

    def _transfer(self, rank: int, call: Collective) -> Wait:
        wait = Wait({rank: call}, members_known=bool(call.sends_to or call.receives_from))
        for peer in {*call.sends_to, *call.receives_from}:
            theirs = self.pending.get(peer, ())
            running = [each for each in (theirs[:1] if call.on_gpu else theirs) if each.group == call.group]
            receives = peer not in call.sends_to or any(rank in each.receives_from for each in running)
            sends = peer not in call.receives_from or any(rank in each.sends_to for each in running)
            if not (receives and sends):
                member = self.job.ranks.get(peer)
                (wait.unclear if member and not member.records(call.backend) else wait.missing).append(peer)
        return wait

    @functools.cached_property
    def _users(self) -> defaultdict[Sequencer, list[int]]:
        """Where a group's members are not on record, those that have used it are some of them."""
        users: defaultdict[Sequencer, list[int]] = defaultdict(list)
        for rank, snapshot in self.job.ranks.items():
            for sequencer in snapshot.latest:
                users[sequencer].append(rank)
        return users


def _presumably_pending(snapshot: RankSnapshot, blocked_in: str) -> tuple[Collective, ...]:
    """Where the record leaves the end of the last operation open, a stack that waits settles it."""
    last = snapshot.collectives[-1] if snapshot.collectives else None
    if last is None or last.state != "unknown":
        return ()
    if (blocked_in and last.place == snapshot.place) or activity.synchronizes(snapshot.frames):
        return (replace(last, state="scheduled"),)
    return ()


def _has_finished(member: RankSnapshot, call: Collective) -> bool:
    """For a member that has issued this collective. Its record may have dropped the finished ones."""
    return not any(
        each.state != "completed" and 0 < each.number <= call.number and each.sequencer == call.sequencer
        for each in (*member.pending, member.latest[call.sequencer])
    )
