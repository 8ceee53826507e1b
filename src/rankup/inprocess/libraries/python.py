"""Python's standard library: uncaught exceptions, multiprocessing, signals and fsync."""

from __future__ import annotations

import errno
import functools
import os
import signal
import sys
from types import TracebackType
from typing import Any

from .. import channel, exceptions, protocol, secret_names, stack_signal
from ..rank import this_process
from . import torchrun

# An agent that takes longer to answer does not hold the job up.
_BRIEFLY = 3.0


def install_excepthook(_: object) -> None:
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            shown = exceptions.report(error) if this_process.is_rank else torchrun.report_error(error)
        except Exception:
            shown = False
        # A hook that was here before may do more than print.
        if not shown or previous is not sys.__excepthook__:
            previous(kind, error, trace)

    sys.excepthook = excepthook


def watch_spawned_functions(process: Any) -> None:
    """multiprocessing catches a child's exception itself, and may end it without the exit handlers."""
    run = process.BaseProcess.run

    @functools.wraps(run)
    def watched_run(self: Any) -> None:
        try:
            run(self)
        except SystemExit as ending:
            # torch.multiprocessing.spawn turns an exception into sys.exit(1).
            if this_process.is_rank and ending.code and isinstance(ending.__context__, Exception):
                exceptions.report(ending.__context__)
            raise
        except Exception as error:
            if this_process.is_rank and exceptions.report(error):
                raise SystemExit(1) from None
            raise
        finally:
            this_process.say_goodbye()

    process.BaseProcess.run = watched_run


def report_exit_statuses(popen_fork: Any) -> None:
    """A server's parent may reap a worker before the agent has read how it ended."""
    poll = popen_fork.Popen.poll

    @functools.wraps(poll)
    def poll_and_report(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_running = self.returncode is None
        status = poll(self, *args, **kwargs)
        if status and was_running and status != -signal.SIGTERM and not this_process.is_rank:
            channel.call(
                protocol.Reaped(kind="reaped", pid=self.pid, status=status, local_rank=None), _BRIEFLY
            )
        return status

    popen_fork.Popen.poll = poll_and_report


def outlive_user_signals(_: object) -> None:
    """A scheduler warns every process of a job. A launcher would die of that, and take the ranks with it."""
    # DeepSpeed starts a second launcher below the first.
    is_deepspeeds = "deepspeed.launcher.launch" in getattr(sys, "orig_argv", ())
    if os.environ.get(protocol.LAUNCHER_VARIABLE) or is_deepspeeds:
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                # A handler, unlike ignoring, is not passed on to the ranks.
                signal.signal(number, lambda *_: None)


def notice_signal_handlers(module: Any) -> None:
    """A heartbeat would tell the agent too, unless the job takes the interpreter before the next."""
    set_handler = module.signal

    @functools.wraps(set_handler)
    def tell_and_set(number: int, handler: Any) -> Any:
        if number == stack_signal.NUMBER and stack_signal.is_ours():
            channel.call(protocol.SignalTaken(kind="signal taken"))
        return set_handler(number, handler)

    module.signal = tell_and_set


def let_saves_finish(_: object) -> None:
    """Once a rank has failed, a launcher ends the others. Those in Python all do so through these two."""
    for name in ("kill", "killpg"):
        setattr(os, name, _after_saves(getattr(os, name)))


def _after_saves(send: Any) -> Any:
    ending = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

    @functools.wraps(send)
    def send_after_saves(target: Any, number: Any) -> None:
        if number in ending and isinstance(target, int):
            message = protocol.Signalling(kind="signalling", target=abs(target), number=int(number))
            while channel.call(message, _BRIEFLY).get("wait"):
                pass
        send(target, number)

    # pickle looks it up there.
    send_after_saves.__module__ = "os"
    return send_after_saves


def notice_secrets(_: object) -> None:
    """As from a .env file. It is told at once, since the process may die without a last word."""
    putenv = os.putenv
    told: dict[str, str] = {}

    @functools.wraps(putenv)
    def putenv_and_tell(name: Any, value: Any) -> None:
        putenv(name, value)
        name, value = os.fsdecode(name), os.fsdecode(value)
        if told.get(name) != value and secret_names.may_hold_one(name, value):
            told[name] = value
            channel.call(protocol.SecretSet(kind="secret set", name=name, value=value), _BRIEFLY)

    os.putenv = putenv_and_tell


def allow_fsync(_: object) -> None:
    """Standard output may have been a file, and is now a pipe that leads to it."""
    for name in ("fsync", "fdatasync"):
        setattr(os, name, _tolerating_pipes(getattr(os, name)))


def _tolerating_pipes(sync: Any) -> Any:
    @functools.wraps(sync)
    def tolerant(fd: Any) -> None:
        try:
            sync(fd)
        except OSError as error:
            number = fd if isinstance(fd, int) else fd.fileno()
            if error.errno != errno.EINVAL or not any(os.path.sameopenfile(number, own) for own in (1, 2)):
                raise

    return tolerant
