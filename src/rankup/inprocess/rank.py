"""Inside a rank: it calls its agent, answers questions from a thread, and reports its own end."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from select import POLLIN, poll

from . import channel, protocol, stack_signal, stacks
from .descriptors import Kept
from .progress import Progress

# A rank's children inherit its variables, and must not pass for it.
_OWNER_VARIABLE, _WORLD_VARIABLE = "RANKUP_RANK_OWNER", "RANKUP_RANK_WORLD"
# Set once that rank has joined its group. What it starts from then on cannot be a member of its world.
_JOINED_VARIABLE = "RANKUP_RANK_JOINED"
_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPI_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Seconds. Nothing wakes a thread whose descriptor another thread has closed.
_CHECK_EVERY = 2.0
# A job that has just closed its descriptors counts on the lowest numbers being free.
_REARRANGING = 0.5


class ThisProcess:
    def __init__(self) -> None:
        self._connection: channel.KeptSocket | None = None
        # Where faulthandler writes, and whether it writes a crash there too.
        self._stacks: Kept | None = None
        self._takes_crashes = False
        self._hello: protocol.Hello | None = None
        # Held while the watching thread is inside torch, where the interpreter's exit would abort it.
        self._busy = _thread.allocate_lock()
        self._leaving = False
        self.before_goodbye: Callable[[], None] = lambda: None
        self._progress = Progress(_thread.get_ident())
        os.register_at_fork(after_in_child=self._forget)
        # Registered first, so it runs after the job's own exit handlers.
        atexit.register(self.say_goodbye)

    @property
    def is_rank(self) -> bool:
        return self._connection is not None

    @property
    def is_helper(self) -> bool:
        return bool(self._hello and self._hello["owner"] == "rank")

    @property
    def world(self) -> str:
        return self._hello["world"] if self._hello else ""

    def register_if_launched_as_rank(self) -> None:
        env = os.environ
        if rank_above():
            return
        by_mpi = False
        for names in _MPI_VARIABLES:
            # MPI may have started only torchrun, whose ranks inherit its variables.
            if all(name in env for name in names) and "TORCHELASTIC_RUN_ID" not in env:
                by_mpi = True
                for index, name in enumerate(names):
                    env.setdefault(_TORCH_VARIABLES[index], env[name])
        rank, size, local_rank = (env.get(name, "") for name in _TORCH_VARIABLES[:3])
        if rank.isdigit() and size.isdigit() and local_rank:
            self._register(int(rank), int(size), protocol.MAIN_WORLD, "", joined=by_mpi, by_mpi=by_mpi)

    def join(self, rank: int, world_size: int, world: str) -> bool:
        """For init_process_group, which knows better than the launcher's variables who this is.

        Returns False in a rank's helper, which is no member of that rank's world.
        """
        hello, is_engine = self._hello, world.startswith(protocol.ENGINES)
        owner: protocol.Owner = "ray" if protocol.RAY_VARIABLE in os.environ else ""
        if hello:
            # It stays in its first world, so that the ranks are seen together while they change stores.
            world, owner = hello["world"], hello["owner"]
        elif above := rank_above():
            is_private = world_size == 1 or _is_captured_by(above)
            if is_private and not is_engine:
                return False
            # A rank may also start the other ranks, as Lightning does.
            if is_engine or _JOINED_VARIABLE in os.environ:
                owner = "rank"
            elif not owner:
                world = os.environ.get(_WORLD_VARIABLE, world)
        self._register(rank, world_size, world, owner, joined=True, by_mpi=bool(hello and hello["by_mpi"]))
        if world_size > 1:
            os.environ[_JOINED_VARIABLE] = "1"
        return owner != "rank"

    def _register(
        self,
        rank: int,
        world_size: int,
        world: str,
        owner: protocol.Owner,
        joined: bool,
        by_mpi: bool,
    ) -> None:
        self._progress = Progress(_thread.get_ident())
        try:
            self._hello = protocol.Hello(
                kind="hello",
                rank=rank,
                world_size=world_size,
                world=world,
                owner=owner,
                joined=joined,
                by_mpi=by_mpi,
                parent=os.getppid(),
                thread=_thread.get_ident(),
                restartable=owner == "ray" or (not owner and _launcher_restarts()),
            )
            if self._connection is None:
                self._connect()
                os.environ.update({_OWNER_VARIABLE: str(os.getpid()), _WORLD_VARIABLE: world})
                # Not a threading.Thread, so that the job sees no thread but its own.
                _thread.start_new_thread(self._answer, ())
            _introduce(self._hello)
        except (ConnectionError, EOFError):
            pass  # no agent is listening
        except Exception as error:
            sys.stderr.write(f"rankup: process {os.getpid()} runs unwatched: {error!r}\n")

    def report_exception(self, text: str, counters: list[tuple[str, int]]) -> bool:
        """Returns whether the agent will show the traceback, so that this process need not."""
        _flush()
        message = protocol.Raised(kind="raised", traceback=text, counters=counters, details=self._details())
        return channel.call(message).get("shown", False)

    def say_goodbye(self) -> None:
        if not self.is_rank or self._leaving:
            return
        _flush()
        self.before_goodbye()
        if stacks.others_still_run():
            # multiprocessing waits for them after this, and then runs no exit handlers.
            channel.call(protocol.FunctionReturned(kind="function returned"))
            return
        self._leaving = True
        self._busy.acquire(timeout=2)
        channel.call(protocol.Goodbye(kind="goodbye", details=self._details()))

    def _connect(self) -> None:
        with channel.dial() as connection:
            if not (self._stacks and self._stacks.is_ours()):
                self._stacks = Kept(nameless_file())
                stack_signal.register(self._stacks.fd)
                self._takes_crashes |= not faulthandler.is_enabled()
                if self._takes_crashes:
                    faulthandler.enable(self._stacks.fd)
            channel.send(connection, protocol.Connect(kind="connect"), [self._stacks.fd])
            channel.receive_reply(connection)
            self._connection = channel.KeptSocket(connection)

    def _answer(self) -> None:
        # The job's signals must wake its own threads.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {stack_signal.NUMBER})
        with contextlib.suppress(Exception):
            while self._connection and self._stacks:
                self._answer_on(self._connection, self._stacks)
                # The job has closed a descriptor of ours.
                self._connection.close()
                time.sleep(_REARRANGING)
                self._connect()
                if self._hello:
                    channel.call(self._hello)

    def _answer_on(self, connection: channel.KeptSocket, stacks_file: Kept) -> None:
        """Returns when a descriptor is no longer ours."""
        answer: protocol.Answer = protocol.Watching(kind="watching", thread=_thread.get_native_id())
        try:
            while stacks_file.is_ours():
                channel.send(connection, answer)
                self._sample_until_asked(connection)
                question = channel.receive_question(connection)
                with self._busy:
                    answer = answer_to(question, self._progress)
        except (EOFError, OSError) as error:
            if connection.is_ours():
                # Ray's workers are Ray's to end.
                if isinstance(error, (EOFError, ConnectionError)) and protocol.RAY_VARIABLE not in os.environ:
                    _end_if_orphaned(connection.peer[0])
                raise

    def _sample_until_asked(self, connection: channel.KeptSocket) -> None:
        """Or until the descriptor is no longer ours. A read that waited could take the job's own bytes."""
        poller = poll()
        poller.register(connection, POLLIN)
        while True:
            seconds = self._progress.sampler.until_tick()
            if poller.poll(1000 * (_CHECK_EVERY if seconds is None else seconds)):
                return
            if seconds is not None:
                with self._busy, contextlib.suppress(Exception):
                    self._progress.tick()
            elif not connection.is_ours():
                return

    def _details(self) -> protocol.Details:
        try:
            return self._progress.at_exit()
        except Exception:
            return {}

    def _forget(self) -> None:
        if self._connection:
            self._connection.close()
            stack_signal.unregister()
        self._connection = self._stacks = None
        self._hello, self._leaving, self._busy = None, False, _thread.allocate_lock()
        self._takes_crashes = False


def answer_to(question: protocol.Question, progress: Progress) -> protocol.Answer:
    try:
        if question["kind"] == "profile":
            profile = progress.profile(question["fast"], question["read_recorders"])
            return protocol.Profiled(kind="profiled", profile=profile)
        heartbeat = progress.heartbeat(question["kind"] == "heartbeat" and question["sample"])
        details = progress.snapshot(heartbeat) if question["kind"] == "snapshot" else None
    except Exception as error:
        if question["kind"] == "profile":
            return protocol.Profiled(kind="profiled", profile=None)
        import traceback

        return protocol.Fault(kind="fault", traceback=traceback.format_exc(), error=repr(error)[:200])
    return protocol.Progress(
        kind="progress", heartbeat=heartbeat, details=details, signal_is_ours=stack_signal.is_ours()
    )


def _introduce(hello: protocol.Hello) -> None:
    _flush()
    with channel.dial() as connection:
        channel.send(connection, hello, [1, 2])
        _, replacements = channel.receive_reply(connection)
    for number, replacement in enumerate(replacements, 1):
        os.dup2(replacement, number)
        os.close(replacement)


def _launcher_restarts() -> bool:
    used, allowed = (
        int(os.environ.get(f"TORCHELASTIC_{name}", "0")) for name in ("RESTART_COUNT", "MAX_RESTARTS")
    )
    return used < allowed and protocol.RESTARTS_VARIABLE not in os.environ


def rank_above() -> str:
    """The pid of the rank that started this process, if one did."""
    owner = os.environ.get(_OWNER_VARIABLE, "")
    return "" if owner == str(os.getpid()) else owner


def _is_captured_by(parent: str) -> bool:
    """As a trial run is, whose errors are data to the rank that has started it."""
    try:
        return not os.path.samestat(os.fstat(2), os.stat(f"/proc/{parent}/fd/2"))
    except OSError:
        return False


def nameless_file() -> int:
    """Python builds for an old glibc, such as conda's, lack os.memfd_create."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rankup-stacks")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _end_if_orphaned(agent: int) -> None:
    """The subreaper ends a job whose agent was killed, unless `pkill -9 -f rankup` got both."""
    time.sleep(1)
    try:
        with open(f"/proc/{agent}/stat") as stat:
            alive = stat.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError:
        alive = False
    except OSError:
        alive = True
    # From another pid namespace the agent's id reads 0, and says nothing.
    if agent and not alive:
        os.killpg(0, signal.SIGKILL)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


this_process = ThisProcess()
