"""Whom to ask for a heartbeat. While a job runs smoothly, one rank mostly speaks for its node."""

from __future__ import annotations

from collections.abc import Sequence

from rankup.agent.ranks import MonitoredRank

# In beats: how long a job must have run smoothly, and how often all ranks are asked from then on.
_SETTLED, _ALL_EVERY = 10, 6
# In seconds: a rank that has stood still for longer is in doubt, and a user who is less patient is too.
_STILL, _LEAST_PATIENCE = 2.5, 30.0


class Polling:
    """It saves processor time. A hang is seen a few seconds later for it, and never sooner."""

    def __init__(self) -> None:
        self._smooth_beats = 0

    def whom(self, ranks: Sequence[MonitoredRank], patience: float) -> Sequence[MonitoredRank]:
        """`patience` is how long the job may stand still before anything is done about it."""
        smooth = patience >= _LEAST_PATIENCE and all(
            not rank.unanswered_since
            and rank.heartbeats.completed
            and rank.heartbeats.still_for < _STILL
            and not rank.heartbeats.longest_wait
            for rank in ranks
        )
        self._smooth_beats = self._smooth_beats + 1 if smooth and ranks else 0
        return ranks[:1] if self.asks_one else ranks

    @property
    def asks_one(self) -> bool:
        return self._smooth_beats > _SETTLED and self._smooth_beats % _ALL_EVERY > 0
