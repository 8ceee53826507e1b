"""A job's entries on disk, one JSON object a line, and their replay.

A file begins with the whole state, so it replays by itself. When it is full it becomes the previous one.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from rankup import records
from rankup.coordinator import policy
from rankup.host.background import Writer
from rankup.job import fold
from rankup.job.events import Action, Entry, Heartbeat
from rankup.job.state import JobState
from rankup.version import __version__

NAME, PREVIOUS_NAME = "events.jsonl", "events.previous.jsonl"
LIMIT = 4 << 20
# What an entry counts for in the backlog of a disk that hangs, in bytes.
_ENTRY_SIZE = 320
# Heartbeats go to the thread so many at a time, since waking it costs more than writing one.
_BATCH = 64
_ENCODER = json.JSONEncoder(separators=(",", ":"))


class EventLog:
    """An observer. It writes from a thread, since a file system can hang, and gives up at the first loss."""

    def __init__(self, directory: Path, state: JobState, say: Callable[[str], None] = lambda _: None) -> None:
        self._path, self._say = directory / NAME, say
        self._writer = Writer(self._give_up)
        self._file: IO[str] | None = None
        self._batch: list[Entry] = []
        self._room = 0
        self._full = self._broken = False
        self._begin(state)

    def __call__(self, entry: Entry, state: JobState) -> None:
        if self._broken:
            return
        self._batch.append(entry)
        if self._full:
            self._hand_over()
            self._begin(state)
        elif len(self._batch) >= _BATCH or not isinstance(entry.what, Heartbeat):
            self._hand_over()

    def close(self) -> None:
        self._hand_over()
        self._writer.submit(self._close_file)
        self._writer.wait()

    def _hand_over(self) -> None:
        self._writer.submit(partial(self._append, self._batch), len(self._batch) * _ENTRY_SIZE)
        self._batch = []

    def _begin(self, state: JobState) -> None:
        self._full = False
        self._writer.submit(partial(self._open, {"rankup": __version__, "state": records.encode(state)}))

    def _give_up(self, why: str) -> None:
        """With a gap, the file would not replay."""
        self._broken = True
        self._say(f"{self._path} ends here: {why}. The job is not affected.")

    def _open(self, opening: dict[str, Any]) -> None:
        if self._file:
            self._close_file()
            self._path.replace(self._path.with_name(PREVIOUS_NAME))
        self._file = open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "w")  # noqa: SIM115
        # In pieces, since one call would hold the interpreter, and with it the agent's loop.
        size = sum(map(self._file.write, _ENCODER.iterencode(opening))) + self._file.write("\n")
        # The state of a large job must not fill a file by itself.
        self._room = max(LIMIT, 2 * size)

    def _append(self, entries: list[Entry]) -> None:
        if self._broken or not self._file:
            return
        had_room = self._room > 0
        self._room -= self._file.write("".join(map(_line, records.encode(entries))))
        self._full |= had_room and self._room <= 0
        self._file.flush()

    def _close_file(self) -> None:
        if self._file:
            self._file.close()


def read(path: Path) -> tuple[JobState, list[Entry]]:
    """The state at the file's start, and its entries. A killed job's last line may be cut off."""
    opening, *lines = path.read_text().split("\n")[:-1]
    state = records.decode(JobState, json.loads(opening)["state"])
    return state, [records.decode(Entry, json.loads(line)) for line in lines]


def replay(state: JobState, entries: list[Entry]) -> Iterator[tuple[Entry, Action | None]]:
    """Each decision that this node made, with what the policy decides now in the same state."""
    for entry in entries:
        if isinstance(entry.what, Action) and entry.node == state.here:
            yield entry, policy.decide(state, entry.at)
        fold.apply(state, entry)


def _line(data: Any) -> str:
    return _ENCODER.encode(data) + "\n"
