"""Asks NCCL's RAS about this node's job, off the loop and with a deadline."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace

from rankup.attach import ras
from rankup.job.attempts import RasCounts

_MOST_LINES = 12
# Those who ask within this many seconds share an answer.
_FRESH = 0.4


class RasClient:
    def __init__(self) -> None:
        self._query: asyncio.Task[ras.JobCounts | None] | None = None
        self._answered_at = 0.0
        # The highest that each count has been, since a rank may miss an answer.
        self._highest: dict[tuple[str, int], int] = {}

    async def counts(self, pids: Mapping[int, int], world_size: int, patience: float) -> ras.JobCounts | None:
        """`pids` has the rank of each process on this node."""
        if not self._query or (self._query.done() and time.monotonic() - self._answered_at > _FRESH):
            self._query = asyncio.create_task(self._ask(pids, world_size))
        done, _ = await asyncio.wait([self._query], timeout=patience)
        return done.pop().result() if done else None

    async def progress(
        self, pids: Mapping[int, int], world: str, world_size: int, patience: float
    ) -> RasCounts | None:
        """The counts, and whether any has grown since this was last called."""
        if not (found := await self.counts(pids, world_size, patience)):
            return None
        grown = {key: count for key, count in found.launched.items() if count > self._highest.get(key, 0)}
        communicators = {name for name, _ in found.launched}
        if communicators:
            self._highest = {key: count for key, count in self._highest.items() if key[0] in communicators}
        self._highest.update(grown)
        ranks = tuple(replace(each, world=world) for each in found.ranks)
        return RasCounts(ranks, bool(grown), found.problems[:_MOST_LINES])

    async def _ask(self, pids: Mapping[int, int], world_size: int) -> ras.JobCounts | None:
        try:
            return await asyncio.to_thread(ras.of_running_job, pids, world_size)
        finally:
            self._answered_at = time.monotonic()
