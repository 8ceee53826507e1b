"""Hands failures to the agent, which shows the first one in place of every process's own account."""

from __future__ import annotations

import functools
import os
import signal
import sys
from types import TracebackType
from typing import Any

from . import counters, line
from .rank import LAUNCHER_VARIABLE, RESTARTS_VARIABLE, this_process

# How launchers say that a rank has failed.
_LAUNCHER_ERRORS = {
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SignalException",
}
_TORCHRUN_CHATTER = ("Sending process", "failed (exitcode", "Received %s death signal", "Terminating process")
_TRACEBACK_LIMIT = 12_000
_HERE = os.path.dirname(__file__)


def install_excepthook(_: object) -> None:
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            shown = _report(error)
        except Exception:
            shown = False
        # A hook that was here before may do more than print.
        if not shown or previous is not sys.__excepthook__:
            previous(kind, error, trace)

    sys.excepthook = excepthook


def outlive_user_signals(_: object) -> None:
    """A scheduler warns every process of a job. A launcher would die of that, and take the ranks with it."""
    # DeepSpeed starts a second launcher below the first.
    if os.environ.get(LAUNCHER_VARIABLE) or "deepspeed.launcher.launch" in getattr(sys, "orig_argv", ()):
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                # A handler, unlike ignoring, is not passed on to the ranks.
                signal.signal(number, lambda *_: None)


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
                _report(ending.__context__)
            raise
        except Exception as error:
            if this_process.is_rank and _report(error):
                raise SystemExit(1) from None
            raise
        finally:
            this_process.say_goodbye()

    process.BaseProcess.run = watched_run


def report_exit_statuses(errors: Any) -> None:
    """Only the parent learns for certain how a rank ended, and ranks need not be Python."""
    finish = errors.ProcessFailure.__post_init__

    def finish_and_report(self: Any) -> None:
        finish(self)
        line.ask({"kind": "reaped", "pid": self.pid, "status": self.exitcode, "local_rank": self.local_rank})

    errors.ProcessFailure.__post_init__ = finish_and_report


def count_restarts(agent: Any) -> None:
    """Each attempt has a torchrun of its own, which must tell its ranks the job's restart count."""
    start = agent.LocalElasticAgent._start_workers

    @functools.wraps(start)
    def start_workers(self: Any, group: Any) -> Any:
        if group.spec.max_restarts:
            os.environ.pop(RESTARTS_VARIABLE, None)  # it restarts them itself
        if RESTARTS_VARIABLE not in os.environ:
            return start(self, group)
        used, allowed = map(int, os.environ[RESTARTS_VARIABLE].split("/"))
        group.spec.max_restarts, self._remaining_restarts = allowed, allowed - used
        try:
            return start(self, group)
        finally:
            group.spec.max_restarts = self._remaining_restarts = 0

    agent.LocalElasticAgent._start_workers = start_workers


def quieten_torchrun(agent: Any) -> None:
    """Drop its lines about stopping the other ranks, which blame them."""
    import logging

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_TORCHRUN_CHATTER)

    for name in (
        agent.__name__,
        "torch.distributed.elastic.multiprocessing.api",
        "torch.multiprocessing.spawn",
    ):
        logging.getLogger(name).addFilter(is_news)


def _report(error: BaseException) -> bool:
    if this_process.is_rank:
        return this_process.report_exception(_format(error), counters.of(error))
    if type(error).__name__ not in _LAUNCHER_ERRORS:
        return False
    _drop_torchruns_handlers()
    if type(error).__name__ == "ProcessExitedException":
        ended: Any = error
        line.ask(
            {"kind": "reaped", "pid": ended.pid, "status": ended.exit_code, "local_rank": ended.error_index}
        )
    return bool(line.ask({"kind": "launcher raised", "traceback": _format(error)}).get("shown"))


def _drop_torchruns_handlers() -> None:
    """They outlast its ranks and raise, so the signal that ends the job would add a traceback."""
    for number in signal.valid_signals():
        if getattr(signal.getsignal(number), "__name__", "") == "_terminate_process_handler":
            signal.signal(number, signal.SIG_DFL)


def _format(error: BaseException) -> str:
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{_HERE}'))
    if len(text) > _TRACEBACK_LIMIT:
        text = f"{text[: _TRACEBACK_LIMIT // 2]}\n  [...]\n{text[-_TRACEBACK_LIMIT // 2 :]}"
    return text
