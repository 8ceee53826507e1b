"""Holds a repaired job's ranks at init_process_group, until the repair has met the script's own settings.

The preflight runs before the script, which may then pick another card or GPU. That can make a repair
needless, or undo it. Only a job that has been repaired waits here.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

from rankup.inprocess.protocol import Reconsider, is_reconsidered
from rankup.preflight.messages import ScriptSettings

# How long the ranks wait for each other. They would do so in init_process_group anyway.
GATHER_TIME = 600.0
# A rank goes on by itself after this long, which is more than that wait and a whole preflight.
RANKS_PATIENCE = 3600

EnvChanges = Mapping[str, str | None]
# It gets the messages of this node's ranks, in order, or none if they have not all come.
Decide = Callable[[Sequence[Reconsider]], Awaitable[Mapping[int, EnvChanges]]]


class Gathering:
    """The ranks of one node that have come to init_process_group."""

    def __init__(self, size: int, decide: Decide) -> None:
        self._size = size
        self._messages: dict[int, Reconsider] = {}
        self._complete = asyncio.Event()
        self._waiting = 0
        self._decision = asyncio.create_task(self._gather(decide))

    @property
    def is_open(self) -> bool:
        return not (self._complete.is_set() or self._decision.done())

    async def join(self, message: Reconsider) -> EnvChanges:
        self._messages[message["rank"]] = message
        if len(self._messages) >= self._size:
            self._complete.set()
        self._waiting += 1
        try:
            return (await asyncio.shield(self._decision)).get(message["rank"], {})
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._decision.cancel()

    async def _gather(self, decide: Decide) -> Mapping[int, EnvChanges]:
        try:
            await asyncio.wait_for(self._complete.wait(), GATHER_TIME)
        except asyncio.TimeoutError:
            self._complete.set()
            return await decide(())
        return await decide([self._messages[rank] for rank in sorted(self._messages)])


def script_settings(message: Reconsider, place: int, given: EnvChanges) -> ScriptSettings:
    """What the rank has that rankup has not `given` it. `place` is its GPU unless it picks another."""
    expected, actual = {**os.environ, **given}, message["env"]
    names = {name for name in (*expected, *actual) if is_reconsidered(name) and "NCCL_DEBUG" not in name}
    env = {name: actual.get(name) for name in sorted(names) if actual.get(name) != expected.get(name)}
    return ScriptSettings(env, None if message["gpu"] == place else message["gpu"])


def replacing(old: EnvChanges, new: EnvChanges, script: ScriptSettings) -> dict[str, str | None]:
    """The changes that take a rank from one repair to another."""
    undone = {name: os.environ.get(name) for name in old if name not in script.env}
    return {name: value for name, value in {**undone, **new}.items() if is_reconsidered(name)}
