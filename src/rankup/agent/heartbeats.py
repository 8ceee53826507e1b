"""From one rank's heartbeats: whether it moves, and for how long each of its groups has not."""

from __future__ import annotations

from rankup.inprocess import protocol
from rankup.job.stacks import Frame


class Heartbeats:
    """Times run from one heartbeat to another, so a rank that has stopped answering does not seem to wait."""

    def __init__(self) -> None:
        # How many operations it has begun, in all groups.
        self.begun = 0
        # A time by which nothing had gone wrong: all that it had begun by then has finished, and more.
        self.healthy_at = 0.0
        # The next such time, with the last operation that each group had begun by then.
        self._unproven: tuple[float, dict[str, int]] = (0.0, {})
        self._statuses: dict[str, tuple[int, int]] = {}
        self._numbers = self._position = ""
        self._in_distributed = False
        # As of the last one: whether it trains, whether its engine has no request, and whether it has moved.
        self.trains = self.rests = self.has_moved = False
        self._outline: list[tuple[str, int, str]] = []
        self._moved_at = self._code_moved_at = self._heard_at = 0.0
        # For each group with an unfinished operation, when it last moved.
        self._waiting_since: dict[str, float] = {}

    def take(self, heartbeat: protocol.Heartbeat, now: float) -> tuple[bool, bool]:
        """Returns whether a collective has begun or ended, and whether the training thread has moved."""
        statuses, self.begun = heartbeat["statuses"], heartbeat["begun"]
        self._waiting_since = self._waits(statuses, now)
        self._prove_health(statuses, now)
        collectives = (statuses, heartbeat["numbers"]) != (self._statuses, self._numbers)
        code = heartbeat["position"] != self._position
        self._statuses, self._numbers, self._position = statuses, heartbeat["numbers"], heartbeat["position"]
        self._in_distributed, self._heard_at = heartbeat["in_distributed"] and not code, now
        self._outline, self.has_moved = heartbeat["outline"], collectives
        self.trains, self.rests = heartbeat["trains"], heartbeat["rests"]
        if collectives:
            self._moved_at = now
        if code:
            self._code_moved_at = now
        return collectives, code

    def start_clock(self, now: float) -> None:
        """It has not stood still before this."""
        self._moved_at = self._code_moved_at = self._heard_at = now

    def at_one_line_for(self, until: float | None = None) -> float:
        """Up to its last heartbeat, or `until` a later time."""
        return (until or self._heard_at) - self._code_moved_at

    def forget_waits(self) -> None:
        """The entries show no unfinished collective. Some recorders never count the end of a send."""
        self._waiting_since = {}

    @property
    def completed(self) -> int:
        """How many operations it has finished, in all groups."""
        return sum(max(completed, 0) for _, completed in self._statuses.values())

    @property
    def frames(self) -> tuple[Frame, ...]:
        """Where the training thread stood at the last heartbeat."""
        return tuple(Frame(*frame) for frame in reversed(self._outline))

    @property
    def pending(self) -> bool:
        return bool(self._waiting_since)

    @property
    def still_for(self) -> float:
        return self._heard_at - self._moved_at

    @property
    def longest_wait(self) -> float:
        in_a_group = self._heard_at - min(self._waiting_since.values(), default=self._heard_at)
        return max(in_a_group, self.still_for if self._in_distributed else 0.0)

    def _waits(self, statuses: dict[str, tuple[int, int]], now: float) -> dict[str, float]:
        waits = {}
        for group, (enqueued, completed) in statuses.items():
            if enqueued != completed and statuses[group] != self._statuses.get(group):
                waits[group] = now
            elif enqueued != completed and group in self._waiting_since:
                waits[group] = self._waiting_since[group]
        return waits

    def _prove_health(self, statuses: dict[str, tuple[int, int]], now: float) -> None:
        """One group that gets on proves nothing while another is stuck."""
        since, then = self._unproven
        begun = {group: enqueued for group, (enqueued, _) in statuses.items() if enqueued > 0}
        # A group whose count has gone back is a new one of the same name.
        stuck = any(done < then.get(group, done) <= enqueued for group, (enqueued, done) in statuses.items())
        if not stuck and any(done > then.get(group, 0) for group, (_, done) in statuses.items()):
            self.healthy_at, self._unproven = since, (now, begun)
        elif all(count <= then.get(group, 0) for group, count in begun.items()):
            self._unproven = (now, begun)
