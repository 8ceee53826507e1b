"""What the user allows the policy to do."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PolicySettings:
    """Times are in seconds. Most are the flag of their name. `grace` runs from a signal to SIGKILL."""

    stall_after: float = 30.0
    kill_after: float | None = None
    max_restarts: int = 0
    recover: bool = False
    check: bool = True
    min_nodes: int = 1
    max_nodes: int = 1
    # How long a job waits for a node to take a lost one's place.
    replace_within: float = 900.0
    grace: float = 30.0
    # Under srun one task's exit status can end or fail them all, so an excluded node stays to the end.
    excluded_nodes_stay: bool = False

    @property
    def patience(self) -> float:
        """How long the job may stand still before anything is done about it."""
        return min(self.stall_after, self.kill_after or self.stall_after)

    @property
    def elastic(self) -> bool:
        return self.max_nodes > self.min_nodes

    @property
    def restarts(self) -> bool:
        """Whether there can be a second attempt."""
        return self.max_restarts > 0 or self.elastic
