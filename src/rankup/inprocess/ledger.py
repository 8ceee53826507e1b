"""Which checkpoints a job has written, and which of them are whole. It is kept beside them, in `_rankup`.

    _rankup/RUN-PLACE/job.json      who the job is
                      NAME.begun    a save that has not finished
                      NAME.whole    one that every rank has finished, with the size of each file
                      requeued      the job has exited with 75, so the same command may go on from here
    _rankup/torn/                   what has been set aside

Each record is a file of its own, written under another name and renamed, so no writer needs a lock.
Trainer leaves a directory that begins with `_` out of what it pushes to the Hub.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

HOME = "_rankup"
_REQUEUED, _SHARED = "requeued", "shared"


class Job(NamedTuple):
    """`command` is a digest, since arguments may hold secrets."""

    run: str
    command: str
    slurm_job: str = ""
    slurm_restarts: int = 0


class NewestWhole(NamedTuple):
    """`path` is the newest whole checkpoint. `faults` says what is wrong with each one that is newer."""

    path: str = ""
    faults: tuple[str, ...] = ()


class Ledger:
    def __init__(self, root: str, place: str, job: Job) -> None:
        """`place` tells apart the trainings of one script that keep their ledgers under one `root`."""
        self._job, self._place = job, digest(place)
        self.home = Path(os.path.abspath(root), HOME)
        self.path = self.home / f"{job.run}-{self._place}"

    def inherit(self) -> None:
        """Take over the ledger that this job had before it was requeued."""
        if self.path.exists():
            return
        jobs = {path: _read(path / "job.json") for path in self.home.glob(f"*-{self._place}")}
        same = {path: job for path, job in jobs.items() if job.get("command") == self._job.command}
        by_slurm = [
            path
            for path, job in jobs.items()
            if self._job.slurm_job
            and job.get("slurm_job") == self._job.slurm_job
            and job.get("slurm_restarts", 0) < self._job.slurm_restarts
        ]
        earlier = by_slurm or [path for path in same if (path / _REQUEUED).exists()]
        # Of several, as in a sweep that is set up by variables, any may be another job's.
        if len(earlier) == 1:
            earlier[0].rename(self.path)
            (self.path / _REQUEUED).unlink(missing_ok=True)
            _write(self.path / "job.json", self._job._asdict())

    def others_requeued(self) -> bool:
        """Whether a job that has exited with 75 has left checkpoints here, which this one has not taken."""
        return not self.path.exists() and any(self.home.glob(f"*-{self._place}/{_REQUEUED}"))

    def mark_shared(self) -> None:
        """A second training of the script saves here too. After a restart, neither knows which is its own."""
        if self.path.exists():
            (self.path / _SHARED).touch()

    def begin(self, checkpoint: str) -> None:
        self._record(checkpoint, ".begun", {})
        # A directory that is written again is a mixture until the end. A file is replaced at once.
        if os.path.isdir(checkpoint):
            self._name(checkpoint, ".whole").unlink(missing_ok=True)

    def commit(self, checkpoint: str, step: int) -> None:
        self._record(checkpoint, ".whole", {"step": step, "time": time.time(), "sizes": sizes(checkpoint)})
        self._name(checkpoint, ".begun").unlink(missing_ok=True)
        for record in self._records(".whole"):
            if not os.path.lexists(record["path"]):  # The framework has rotated it away.
                self._name(record["path"], ".whole").unlink(missing_ok=True)

    def whole(self) -> list[dict[str, Any]]:
        """The records, the newest first."""
        return sorted(self._records(".whole"), key=lambda each: (each["step"], each["time"]), reverse=True)

    def choose(self) -> NewestWhole:
        """If one is whole, the newer ones are set aside. If none is, all stay as they are."""
        if (self.path / _SHARED).exists():
            return NewestWhole()
        whole = self.whole()
        faults = {each["path"]: _fault(each) for each in whole}
        newest = next((index for index, each in enumerate(whole) if not faults[each["path"]]), len(whole))
        torn = {each["path"]: faults[each["path"]] for each in whole[:newest]}
        for each in self._records(".begun"):
            if faults.get(each["path"]) != "" and os.path.lexists(each["path"]):
                torn[each["path"]] = "was not finished"
        if newest == len(whole):
            return NewestWhole("", tuple(f"{path} {fault}" for path, fault in torn.items()))
        return NewestWhole(
            whole[newest]["path"], tuple(f"{p} {fault}{self.shelve(p)}" for p, fault in torn.items())
        )

    def shelve(self, checkpoint: str) -> str:
        """Set it aside. Returns the end of a sentence that says where it is now."""
        where = ""
        if os.path.lexists(checkpoint):
            where = f", and is now in {set_aside(checkpoint, str(self.home / 'torn'))}"
        for suffix in (".begun", ".whole"):
            self._name(checkpoint, suffix).unlink(missing_ok=True)
        return where

    def _record(self, checkpoint: str, suffix: str, facts: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / "job.json").exists():
            _write(self.path / "job.json", self._job._asdict())
        _write(self._name(checkpoint, suffix), {"path": checkpoint, **facts})

    def _records(self, suffix: str) -> list[dict[str, Any]]:
        return list(filter(None, map(_read, self.path.glob(f"*{suffix}"))))

    def _name(self, checkpoint: str, suffix: str) -> Path:
        return self.path / f"{digest(checkpoint)}{suffix}"


def mark_requeued(ledger: str, is_requeued: bool = True) -> None:
    if not is_requeued:  # A node that was excluded has exited with 75, and the job has gone on.
        Path(ledger, _REQUEUED).unlink(missing_ok=True)
    elif os.path.isdir(ledger):
        Path(ledger, _REQUEUED).touch()


def remove(ledger: str) -> None:
    """The job has finished. What was set aside stays."""
    shutil.rmtree(ledger, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(ledger))


def set_aside(checkpoint: str, shelf: str) -> str:
    """Moves it into a new directory on the `shelf`, and returns that."""
    os.makedirs(shelf, exist_ok=True)
    place = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=shelf)
    try:
        os.rename(checkpoint, os.path.join(place, os.path.basename(checkpoint)))
    except OSError:
        os.rmdir(place)
        raise
    return place


def sizes(checkpoint: str) -> dict[str, int]:
    """Of each file, by its path within the checkpoint. A checkpoint that is one file has the path `.`."""
    top = Path(checkpoint)
    files = filter(Path.is_file, top.rglob("*")) if top.is_dir() else [top]
    return {str(each.relative_to(top)): each.stat().st_size for each in files}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


def _fault(record: dict[str, Any]) -> str:
    if not os.path.exists(record["path"]):
        return "is gone"
    found = sizes(record["path"])
    for name, size in record["sizes"].items():
        if name not in found:
            return f"lacks {name}"
        if found[name] < size:
            return f"has {found[name]} of {size} bytes" + ("" if name == "." else f" of {name}")
    return ""


def _read(path: Path) -> dict[str, Any]:
    """A record that a power cut has left empty counts as none, as does another user's."""
    try:
        return dict(json.loads(path.read_text()))
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, TypeError):
        return {}


def _write(path: Path, record: dict[str, Any]) -> None:
    temporary = path.with_name(f"{os.urandom(6).hex()}.tmp")
    temporary.write_text(json.dumps(record))
    temporary.replace(path)
