"""Collects the samples of this node's ranks, for the search for slow ranks."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from typing import Any

from rankup import records
from rankup.agent.ranks import MonitoredRank
from rankup.diagnose.slow_samples import Samples, summarize
from rankup.host import gpu_clocks
from rankup.inprocess import line
from rankup.job.events import CollectProfiles
from rankup.job.profiles import GpuClock, RankProfile

_ANSWER_TIME = 1.5


class Profiler:
    """A rank whose answer is late or unreadable is left out of the round, and nothing else follows."""

    def __init__(self) -> None:
        self._asked: dict[MonitoredRank, asyncio.Future[dict[str, Any]]] = {}
        self._clocks: asyncio.Future[gpu_clocks.Clocks] | None = None

    async def collect(
        self, ranks: Sequence[MonitoredRank], order: CollectProfiles
    ) -> tuple[RankProfile, ...]:
        # Questions must not pile up for a rank that does not read them.
        answers = {rank: self._ask(rank, order) for rank in ranks if rank not in self._asked}
        if answers:
            await asyncio.wait(answers.values(), timeout=_ANSWER_TIME)
        clocks, profiles = self._take_clocks(), []
        for rank, answer in answers.items():
            with contextlib.suppress(Exception):
                samples = records.decode(Samples, answer.result())
                gpu = GpuClock(*clocks[samples.gpu]) if samples.gpu in clocks else None
                if profile := summarize(rank.rank, samples, gpu):
                    profiles.append(profile)
        if order.then_closely and not self._clocks and any(each.on_gpu for each in profiles):
            self._clocks = asyncio.ensure_future(asyncio.to_thread(gpu_clocks.read))
        return tuple(profiles)

    def on_answer(self, rank: MonitoredRank, answer: dict[str, Any]) -> None:
        if question := self._asked.pop(rank, None):
            question.set_result(answer)

    def _ask(self, rank: MonitoredRank, order: CollectProfiles) -> asyncio.Future[dict[str, Any]]:
        answer = self._asked[rank] = asyncio.get_running_loop().create_future()
        question = {"kind": "profile", "closely": order.then_closely, "read_recorders": order.read_recorders}
        try:
            line.send(rank.connection, question, flags=socket.MSG_DONTWAIT)
        except OSError:
            self.on_answer(rank, {})
        return answer

    def _take_clocks(self) -> gpu_clocks.Clocks:
        """What NVML has said during the round. While it does not answer, it is not asked again."""
        if not (self._clocks and self._clocks.done()):
            return {}
        reading, self._clocks = self._clocks, None
        return {} if reading.exception() else reading.result()
