"""A framework's ranks agree on the checkpoint to resume from, and on when a new one is whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from . import channel, protocol, training
from .ledger import Job, Ledger, NewestWhole, digest

# A network file system may take this long to show a host what another has just done.
_VISIBLE_WITHIN = 10.0
# As the script was started. It may change `sys.argv` later.
_ARGUMENTS = list(getattr(sys, "argv", ()))
# The ledgers in which this process has saved, or from which it has resumed.
_used: set[str] = set()


class CheckpointError(RuntimeError):
    """Its first words are those by which `causes/catalogue/checkpoint_damaged.py` knows it."""

    def __init__(self, why: str) -> None:
        super().__init__(f"rankup has no whole checkpoint to resume from: {why}.")


class Checkpoints:
    """Those of one training. Every rank has one, and calls `newest` and `saving` when the others do."""

    def __init__(self, root: str, place: str, world_size: int) -> None:
        self.ledger = Ledger(root, place, _this_job())
        self._is_alone = world_size == 1
        self._is_first = self._is_alone or training.rank() == 0
        self._first_host = ""
        # The checkpoint that the script itself has resumed from, and its step.
        self._origin: tuple[str, int] | None = None
        channel.call(protocol.LedgerOpened(kind="ledger opened", path=str(self.ledger.path)))

    def newest(self, needs: str = "") -> str:
        """Empty if the job has saved none. Every rank must see the file that it `needs` in it."""
        choice, self._first_host = self._gather((self._choose(), socket.gethostname()))[0]
        path, faults = choice
        if faults and not path:
            raise CheckpointError("; ".join(faults))
        if not path:
            return ""
        unseen = self._gather("" if _appears(os.path.join(path, needs).rstrip("/")) else socket.gethostname())
        if hosts := sorted(set(filter(None, unseen))):
            raise CheckpointError(f"{', '.join(hosts)} cannot see {path}")
        _used.add(str(self.ledger.path))
        if self._is_first:
            say(" ".join([*(f"{fault}." for fault in faults), f"Resuming from {path}."]))
        return str(path)

    def note_origin(self, path: str, step: int) -> None:
        """The job can go back to it if its own first save is torn."""
        self._origin = os.path.abspath(path), step

    @contextlib.contextmanager
    def saving(self, path: str, step: int) -> Iterator[None]:
        """The checkpoint is whole once every rank has come to the end of this."""
        path = os.path.abspath(path)
        _used.add(str(self.ledger.path))
        with self._bookkeeping():
            if self._is_first:
                origin, self._origin = self._origin, None
                if origin and os.path.exists(origin[0]) and not self.ledger.whole():
                    self.ledger.commit(*origin)
                self.ledger.begin(path)
        with training.current.saving(path):
            yield
            self._gather(None)
            self.commit(path, step)

    def commit(self, path: str, step: int) -> None:
        with self._bookkeeping():
            if self._is_first:
                self.ledger.commit(os.path.abspath(path), step)

    def why_not_to_add(self, step: int) -> str:
        """Why this rank alone should not add a checkpoint of `step`, if there is a reason."""
        whole = self.ledger.whole()
        if whole and whole[0]["step"] >= step:
            return f"{whole[0]['path']} has its last step already"
        if not whole and socket.gethostname() != self._first_host:
            return f"nothing shows that it shares {self.ledger.home.parent} with {self._first_host}"
        return ""

    @contextlib.contextmanager
    def stage(self) -> Iterator[str]:
        """A directory in which neither the framework nor the script looks for a checkpoint."""
        self.ledger.path.mkdir(parents=True, exist_ok=True)
        path = tempfile.mkdtemp(prefix="rescue-", dir=self.ledger.path)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def add(self, staged: str, path: str, step: int) -> None:
        """Gives a checkpoint that one rank has written alone its proper name."""
        path = os.path.abspath(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self.ledger.shelve(path)
        os.rename(staged, path)
        self.ledger.commit(path, step)

    def _choose(self) -> tuple[str, tuple[str, ...]]:
        if self._is_first:
            try:
                if str(self.ledger.path) in _used:
                    self.ledger.mark_shared()
                self.ledger.inherit()
                if self.ledger.others_requeued():
                    where = self.ledger.home.parent
                    say(f"Not resuming from {where}: it cannot be told that this job wrote what is there.")
                path, faults = self.ledger.choose()
            except OSError as error:
                path, faults = NewestWhole("", (str(error),))
            return path, faults
        return "", ()

    def _gather(self, value: Any) -> list[Any]:
        return [value] if self._is_alone else gather(value)

    @contextlib.contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            text = f"rankup cannot note which checkpoints are whole in {self.ledger.home}: {error.strerror}."
            channel.report_blind_spot("ledger", text)


def gather(value: Any) -> list[Any]:
    """From every rank, through the job's own process group: that is the one path that is known to work."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size()
    sys.modules["torch.distributed"].all_gather_object(values, value)
    return values


def world_size() -> int:
    dist = sys.modules["torch"].distributed
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def say(text: str) -> None:
    channel.call(protocol.CheckpointNews(kind="checkpoint news", text=text))


def _appears(path: str) -> bool:
    deadline = time.monotonic() + _VISIBLE_WITHIN
    while not os.path.exists(path):
        if time.monotonic() > deadline:
            return False
        for directory in (os.path.dirname(os.path.dirname(path)), os.path.dirname(path)):
            with contextlib.suppress(OSError):
                os.listdir(directory)  # This makes NFS look again.
        time.sleep(0.2)
    return True


def _this_job() -> Job:
    env = os.environ
    words = [
        each for each in _ARGUMENTS or sys.argv if not each.startswith(("--local-rank=", "--local_rank="))
    ]
    restarts = env.get("SLURM_RESTART_COUNT", "")
    return Job(
        env.get(protocol.RUN_ID_VARIABLE, ""),
        digest(repr([words, env.get("SLURM_ARRAY_TASK_ID")])),
        env.get("SLURM_JOB_ID", ""),
        int(restarts) if restarts.isdecimal() else 0,
    )
