"""From one rank's heartbeats: whether it moves, and for how long each of its groups has not."""

from __future__ import annotations

from typing import Any

from rankup.job.stacks import Frame


class Heartbeats:
    """Times run from one heartbeat to another, so a rank that has stopped answering does not seem to wait."""

    def __init__(self) -> None:
        # How many operations it has begun, in all groups.
        self.begun = 0
        self._statuses: dict[str, list[int]] = {}
        self._numbers = self._position = ""
        self._in_distributed = False
        self._outline: list[list[Any]] = []
        self._moved_at = self._heard_at = 0.0
        # For each group with an unfinished operation, when it last moved.
        self._waiting_since: dict[str, float] = {}

    def take(self, heartbeat: dict[str, Any], now: float) -> tuple[bool, bool]:
        """Returns whether a collective has begun or ended, and whether the training thread has moved."""
        statuses, self.begun = heartbeat["statuses"], heartbeat["begun"]
        self._waiting_since = {
            group: self._waiting_since[group] if unchanged else now
            for group, (enqueued, completed) in statuses.items()
            if enqueued != completed
            and (
                not (unchanged := statuses[group] == self._statuses.get(group))
                or group in self._waiting_since
            )
        }
        collectives = (statuses, heartbeat["numbers"]) != (self._statuses, self._numbers)
        code = heartbeat["position"] != self._position
        self._statuses, self._numbers, self._position = statuses, heartbeat["numbers"], heartbeat["position"]
        self._in_distributed, self._heard_at = heartbeat["in_distributed"] and not code, now
        self._outline = heartbeat["outline"]
        if collectives:
            self._moved_at = now
        return collectives, code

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
