"""Collects the samples of this node's ranks, for the search for slow ranks."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from rankup.agent.ranks import MonitoredRank
from rankup.diagnose.slow_samples import GroupSamples, Samples, StackSamples, summarize
from rankup.host import gpu_clocks
from rankup.inprocess import protocol
from rankup.job.events import CollectProfiles
from rankup.job.profiles import GpuClock, RankProfile

_ANSWER_TIME = 1.5


class Profiler:
    """A rank whose answer is late or empty is left out of the round, and nothing else follows."""

    def __init__(self) -> None:
        self._asked: dict[MonitoredRank, asyncio.Future[protocol.Profile | None]] = {}
        self._clocks: asyncio.Future[gpu_clocks.Clocks] | None = None

    async def collect(
        self, ranks: Sequence[MonitoredRank], order: CollectProfiles
    ) -> tuple[RankProfile, ...]:
        # Questions must not pile up for a rank that does not read them.
        answers = {rank: self._ask(rank, order) for rank in ranks if rank not in self._asked}
        if answers:
            await asyncio.wait(answers.values(), timeout=_ANSWER_TIME)
        sampled = {
            rank.rank: profile for rank, each in answers.items() if each.done() and (profile := each.result())
        }
        profiles = await asyncio.to_thread(_summarize, sampled, self._take_clocks())
        if order.then_fast and not self._clocks and any(each.on_gpu for each in profiles):
            self._clocks = asyncio.ensure_future(asyncio.to_thread(gpu_clocks.read))
        return profiles

    def on_answer(self, rank: MonitoredRank, answer: protocol.Profile | None) -> None:
        if question := self._asked.pop(rank, None):
            question.set_result(answer)

    def _ask(self, rank: MonitoredRank, order: CollectProfiles) -> asyncio.Future[protocol.Profile | None]:
        answer = self._asked[rank] = asyncio.get_running_loop().create_future()
        question = protocol.AskProfile(
            kind="profile", fast=order.then_fast, read_recorders=order.read_recorders
        )
        if not rank.send(question):
            self.on_answer(rank, None)
        return answer

    def _take_clocks(self) -> gpu_clocks.Clocks:
        """What NVML has said during the round. While it does not answer, it is not asked again."""
        if not (self._clocks and self._clocks.done()):
            return {}
        reading, self._clocks = self._clocks, None
        return {} if reading.exception() else reading.result()


def _summarize(sampled: dict[int, protocol.Profile], clocks: gpu_clocks.Clocks) -> tuple[RankProfile, ...]:
    profiles = []
    for rank, profile in sampled.items():
        samples = Samples(
            profile["times"],
            [GroupSamples(**group) for group in profile["groups"]],
            [StackSamples(**stack) for stack in profile["stacks"]],
            profile["run_delay"],
            profile["gpu"],
            profile["transfers"],
            profile["partners"],
        )
        profiles.append(
            summarize(rank, samples, GpuClock(*clocks[samples.gpu]) if samples.gpu in clocks else None)
        )
    return tuple(filter(None, profiles))
