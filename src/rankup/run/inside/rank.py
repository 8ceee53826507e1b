"""A rank's side of the watch: it enlists, answers questions from a thread, and reports its own end."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import time
from typing import Any

from . import line
from .progress import Progress

# Set for a launcher that may itself have been given a rank's variables.
LAUNCHER_VARIABLE = "RANKUP_LAUNCHER"
# A rank's children inherit its variables, and must not pass for it.
_OWNER_VARIABLE = "RANKUP_RANK_OWNER"
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def stack_signal() -> int:
    """Makes faulthandler write the stacks, even while compiled code holds the interpreter."""
    return signal.SIGRTMAX - 7


class ThisProcess:
    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._thread = _thread.get_ident()
        # Held while the watching thread is inside torch, where the interpreter's exit would abort it.
        self._busy = _thread.allocate_lock()
        self._leaving = False
        self._progress = Progress(self._thread)
        os.register_at_fork(after_in_child=self._forget)
        # Registered first, so it runs after the job's own exit handlers.
        atexit.register(self.say_goodbye)

    @property
    def is_rank(self) -> bool:
        return self._connection is not None

    def enlist_if_launched_as_rank(self) -> None:
        env = os.environ
        if env.get(_OWNER_VARIABLE, str(os.getpid())) != str(os.getpid()):
            return
        by_mpi = False
        for names in _MPI_VARIABLES:
            # MPI may have started only torchrun, whose ranks inherit its variables.
            if all(name in env for name in names) and "TORCHELASTIC_RUN_ID" not in env:
                by_mpi = True
                for ours, theirs in zip(_TORCH_VARIABLES, names, strict=True):
                    env.setdefault(ours, env[theirs])
        rank, size, local_rank = (env.get(name, "") for name in _TORCH_VARIABLES[:3])
        if rank.isdigit() and size.isdigit() and local_rank:
            self.enlist(int(rank), int(size), joined=by_mpi)

    def enlist(self, rank: int, world_size: int, joined: bool) -> None:
        """Tell the supervisor who this is. Called again when init_process_group knows better."""
        self._thread = _thread.get_ident()
        self._progress = Progress(self._thread)
        try:
            if self._connection is None:
                self._connect()
            self._introduce(rank, world_size, joined)
        except (ConnectionError, EOFError):
            pass  # no supervisor is listening
        except Exception as error:
            sys.stderr.write(f"rankup: process {os.getpid()} runs unwatched: {error!r}\n")

    def report_exception(self, text: str) -> bool:
        """Returns whether the supervisor will show the traceback, so that this process need not."""
        _flush()
        return bool(line.ask({"kind": "raised", "traceback": text, **self._last_words()}).get("shown"))

    def say_goodbye(self) -> None:
        if self.is_rank and not self._leaving:
            self._leaving = True
            self._busy.acquire(timeout=2)
            _flush()
            line.ask({"kind": "goodbye", **self._last_words()})

    def _connect(self) -> None:
        connection = line.dial()
        stacks = _nameless_file()
        faulthandler.register(stack_signal(), stacks)
        if not faulthandler.is_enabled():
            faulthandler.enable(stacks)
        line.send(connection, {"kind": "connect"}, [stacks])
        line.receive(connection)
        connection.settimeout(None)
        os.environ[_OWNER_VARIABLE] = str(os.getpid())
        self._connection = connection
        # Not a threading.Thread, so that the job sees no thread but its own.
        _thread.start_new_thread(self._answer, (connection,))

    def _introduce(self, rank: int, world_size: int, joined: bool) -> None:
        restarts = [os.environ.get(f"TORCHELASTIC_{name}", "0") for name in ("RESTART_COUNT", "MAX_RESTARTS")]
        hello = {
            "kind": "hello",
            "rank": rank,
            "world_size": world_size,
            "joined": joined,
            "parent": os.getppid(),
            "thread": self._thread,
            "restartable": int(restarts[0]) < int(restarts[1]),
        }
        _flush()
        with line.dial() as connection:
            line.send(connection, hello, [1, 2])
            _, replacements = line.receive(connection)
        for number, replacement in enumerate(replacements, 1):
            os.dup2(replacement, number)
            os.close(replacement)

    def _answer(self, connection: socket.socket) -> None:
        # The job's signals must wake its own threads.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {stack_signal()})
        try:
            supervisor = line.peer(connection)[0]
            line.send(connection, {"kind": "thread", "id": _thread.get_native_id()})
            while True:
                kind = line.receive(connection)[0]["kind"]
                with self._busy, contextlib.suppress(Exception):
                    answer = self._progress.snapshot() if kind == "snapshot" else self._progress.heartbeat()
                    line.send(connection, {"kind": kind, **answer})
        except (EOFError, ConnectionError):
            _end_if_orphaned(supervisor)
        except Exception:
            return

    def _last_words(self) -> dict[str, Any]:
        try:
            return self._progress.last_words()
        except Exception:
            return {}

    def _forget(self) -> None:
        if self._connection:
            self._connection.close()
            faulthandler.unregister(stack_signal())
        self._connection, self._leaving, self._busy = None, False, _thread.allocate_lock()


def _nameless_file() -> int:
    """Python builds for an old glibc, such as conda's, lack os.memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rankup-stacks")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _end_if_orphaned(supervisor: int) -> None:
    """The keeper ends a job whose supervisor was killed, unless `pkill -9 -f rankup` got both."""
    time.sleep(1)
    try:
        with open(f"/proc/{supervisor}/stat") as stat:
            alive = stat.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        alive = False
    except OSError:
        alive = True
    # From another pid namespace the supervisor's id reads 0, and says nothing.
    if supervisor and not alive:
        os.killpg(0, signal.SIGKILL)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


this_process = ThisProcess()
