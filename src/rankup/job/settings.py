"""What the user allows the policy to do."""

from __future__ import annotations

from dataclasses import dataclass

STALL_AFTER = 30.0


@dataclass(frozen=True)
class PolicySettings:
    """Times are in seconds. Most are the flag of their name. `grace` runs from a signal to SIGKILL."""

    # None is never.
    stall_after: float | None = STALL_AFTER
    kill_after: float | None = None
    # Whether a stall ends the attempt at the timeout of the group that waits.
    obeys_timeouts: bool = False
    max_restarts: int = 0
    recover: bool = False
    jit_checkpoint: bool = False
    check: bool = True
    min_nodes: int = 1
    max_nodes: int = 1
    # How long a job waits for a node to take a lost one's place.
    replace_within: float = 900.0
    # How long an attempt waits for a silent node that no other can replace.
    outage_limit: float = 900.0
    grace: float = 30.0
    # Under srun one task's exit status can end or fail them all, so an excluded node stays to the end.
    excluded_nodes_stay: bool = False

    @property
    def patience(self) -> float:
        """How long the job may stand still before rankup looks for the reason."""
        limits = self.stall_after or STALL_AFTER, self.kill_after, self.obeys_timeouts and STALL_AFTER
        return min(filter(None, limits))

    @property
    def announce_after(self) -> float | None:
        return self.stall_after and min(self.stall_after, self.kill_after or self.stall_after)

    @property
    def elastic(self) -> bool:
        return self.max_nodes > self.min_nodes

    @property
    def restarts(self) -> bool:
        """Whether there can be a second attempt."""
        return self.max_restarts > 0 or self.elastic
