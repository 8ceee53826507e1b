"""Waits for a job's saves to finish, for as long as they get on."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from rankup.agent import notes, saves
from rankup.agent.proc import read_proc
from rankup.agent.ranks import MonitoredRank
from rankup.agent.saves import Save, SaveFinder
from rankup.diagnose import activity
from rankup.host import background
from rankup.inprocess import protocol
from rankup.job.saving import SAVE_LIMIT

# A save that has not got on for this long is stuck.
_STUCK = 30.0
# A checkpoint is often several files, and a copy after them. The next one is waited for this long, or only
# for a moment if the job trains on, since it would come to its next checkpoint.
_NEXT_FILE, _MOMENT = 2.0, 0.1
_POLL, _STACKS_EVERY = 0.05, 0.5
# A wait that is shorter is not worth a line.
_SAY_AFTER = 1.0
# Surveys come every second, or as seldom as keeps them to this share of a core.
_SURVEY_EVERY, _SURVEY_SHARE = 1.0, 0.002
_FILE_SYSTEM = Save("a file system that does not answer", ())


class SaveWait:
    def __init__(
        self,
        processes: Callable[[], list[int]],
        ranks: Callable[[], Sequence[MonitoredRank]],
        clock: Callable[[], float],
    ) -> None:
        self._now = clock
        self._processes, self._ranks, self._finder = processes, ranks, SaveFinder()
        # For each save, its mark and when that last changed. One that is stuck is not waited for twice.
        self._progress: dict[str, tuple[tuple[int, ...], float]] = {}
        self._finding: asyncio.Future[list[Save]] | None = None

    async def survey(self) -> None:
        """For as long as the job runs."""

        def survey() -> float:
            began = time.thread_time()
            self._finder.survey(self._processes(), collectives)
            return time.thread_time() - began

        pause = _SURVEY_EVERY
        while True:
            await asyncio.sleep(pause)
            collectives = self._collectives()
            pause = max(_SURVEY_EVERY, await read_proc(survey) / _SURVEY_SHARE)

    async def finish(
        self, culprits: Collection[int], is_over: Callable[[], Awaitable[bool]], by_stacks: bool
    ) -> None:
        """With `culprits`, no collective will finish. Without `by_stacks`, a stack starts no wait."""
        running = await self._running(culprits, by_stacks)
        began = last_seen = self._now()
        asked = float("-inf")
        # How many collectives the ranks had finished at their first stacks, and the saves that are over.
        collectives: int | None = None
        done: set[str] = set()
        gap, said = _NEXT_FILE if running else 0.0, False
        while (now := self._now()) - last_seen < gap or running:
            if await is_over():
                if running:
                    notes.say(f"cutting a save short: {_listed(running)}.")
                return
            if running and not said and now - began > _SAY_AFTER:
                said = True
                how = "A second Ctrl-C ends the job at once."
                notes.say(f"waiting up to {SAVE_LIMIT:.0f} s for a save to finish: {_listed(running)}. {how}")
            if now - asked >= _STACKS_EVERY:
                if asked >= began and collectives is None:
                    collectives = self._collectives()
                asked = now
                self.ask_for_stacks()
            await asyncio.sleep(_POLL)
            before, running = running, await self._running(culprits, by_stacks=True)
            trains_on = collectives is not None and self._collectives() > collectives
            if trains_on or not done.isdisjoint(running) or not self._living():
                gap = _MOMENT
            done.update(set(before) - set(running))
            last_seen = self._now() if running else last_seen
        if said and self._progress:
            notes.say(f"giving up on {_listed(list(self._progress))}: no progress for {_STUCK:.0f} s.")

    async def are_writing(self) -> bool:
        """For ranks that rankup has just stopped."""
        return bool(await self._running((), by_stacks=False, paused=True))

    def ask_for_stacks(self) -> None:
        for rank in self._living():
            if not rank.unanswered_since:
                rank.ask(protocol.AskSnapshot(kind="snapshot"))

    async def _running(self, culprits: Collection[int], by_stacks: bool, paused: bool = False) -> list[str]:
        """The saves that get on."""
        ranks = self._living()
        in_functions = [
            (rank.rank, rank.pid, function)
            for rank in ranks
            if by_stacks
            and rank.state == "running"
            and rank.rank not in culprits
            and (function := saves.saving_function(rank.last_stack))
            and not (culprits and activity.blocked_in(rank.last_stack))
        ]

        def find() -> list[Save]:
            found = self._finder.find(self._processes(), [rank.pid for rank in ranks], paused)
            return found + [saves.of_rank(*each) for each in in_functions]

        self._finding = self._finding or asyncio.wrap_future(background.start(find))
        if (await asyncio.wait([self._finding], timeout=_SAY_AFTER))[0]:
            finding, self._finding = self._finding, None
            found = finding.result()
        else:
            found = [_FILE_SYSTEM]
        now = self._now()
        for save in found:
            mark, moved_at = self._progress.get(save.what, (save.mark, now - save.idle))
            self._progress[save.what] = save.mark, moved_at if mark == save.mark else now
        if found != [_FILE_SYSTEM]:
            self._progress = {save.what: self._progress[save.what] for save in found}
        return [save.what for save in found if now - self._progress[save.what][1] < _STUCK]

    def _living(self) -> list[MonitoredRank]:
        return [rank for rank in self._ranks() if not rank.phase.has_exited]

    def _collectives(self) -> int:
        return sum(rank.heartbeats.completed for rank in self._ranks())


def _listed(names: Sequence[str]) -> str:
    return names[0] + (f", and {len(names) - 1} more" if names[1:] else "")
