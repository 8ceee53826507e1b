"""What an agent does to a job's checkpoints: it sets a torn one aside, and closes the ledgers."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path

from rankup.agent import notes
from rankup.host import background
from rankup.inprocess import ledger
from rankup.job.training import TornCheckpoint, pattern

# A file system that takes longer has hung, and the job does not wait for it.
_DISK_TIME = 10.0


async def set_aside(torn: Collection[TornCheckpoint]) -> None:
    """Every node tries, since each may have a disk of its own."""

    def move_all() -> None:
        for each in torn:
            try:
                notes.say(f"{each.path} was not finished by every rank, and is now in {_move(each)}.")
            except FileNotFoundError:
                pass  # Another node has done it, or nothing was written.
            except OSError as error:
                notes.say(
                    f"{each.path} was not finished by every rank, and cannot be moved: {error.strerror}."
                )

    if torn:
        await _on_disk(move_all)


async def close_ledgers(ledgers: Collection[str], status: int) -> None:
    """After a failure they stay, for a requeue that Slurm makes by itself."""

    def close() -> None:
        for each in ledgers:
            with contextlib.suppress(OSError):
                if status:
                    ledger.mark_requeued(each, status == os.EX_TEMPFAIL)
                else:
                    ledger.remove(each)

    if ledgers:
        await _on_disk(close)


def _move(torn: TornCheckpoint) -> str:
    path = Path(torn.path)
    path.lstat()
    if torn.pointer and torn.earlier:
        _point_back(Path(torn.pointer), path.name, os.path.basename(torn.earlier))
    # Where there is nothing but checkpoints, a script may take any entry for one.
    if len(set(map(pattern, os.listdir(path.parent)))) == 1:
        with contextlib.suppress(OSError):
            return ledger.set_aside(torn.path, f"{path.parent}.torn")
    return ledger.set_aside(torn.path, str(path.with_name(".torn")))


def _point_back(pointer: Path, torn: str, earlier: str) -> None:
    """It may have been written only in part."""
    if pointer.exists() and (named := pointer.read_text().strip()) != earlier and torn.startswith(named):
        temporary = pointer.with_name(f".{pointer.name}.{os.urandom(4).hex()}")
        temporary.write_text(earlier)
        temporary.replace(pointer)


async def _on_disk(work: Callable[[], None]) -> None:
    await asyncio.wait([asyncio.wrap_future(background.start(work))], timeout=_DISK_TIME)
