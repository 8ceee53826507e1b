"""Joins what this node's monitor and its satellites tell of the job's worlds, as if one had told it all."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from rankup.job.attempts import Waits
from rankup.job.events import Failed, Heartbeat, LauncherRestarted, NodeEvent
from rankup.job.snapshots import kind_of


class Worlds:
    def __init__(self, emit: Callable[[NodeEvent], None]) -> None:
        self._emit = emit
        self._waits: dict[object, tuple[Waits, ...]] = {}
        # Those that have failed or been killed, and that nothing has replaced.
        self.failed: set[str] = set()

    def tell(self, source: object, event: NodeEvent) -> None:
        if isinstance(event, Failed) and event.failure.rank is not None:
            self.failed.add(event.failure.world)
        elif isinstance(event, LauncherRestarted):
            self.failed.clear()
        elif isinstance(event, Heartbeat):
            before = self._living()
            self._waits[source] = event.waits
            event = msgspec.structs.replace(event, waits=sum(self._waits.values(), ()))
            living = self._living()
            # Ray starts its workers again with another store, and perhaps on other hosts.
            kinds = set(map(kind_of, living - before - self.failed))
            if self.failed and living.isdisjoint(self.failed) and kinds >= set(map(kind_of, self.failed)):
                self.tell(source, LauncherRestarted())
        self._emit(event)

    def _living(self) -> set[str]:
        return {each.world for waits in self._waits.values() for each in waits}
