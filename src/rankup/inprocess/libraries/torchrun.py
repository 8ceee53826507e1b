"""torchrun and torch.multiprocessing.spawn: how their ranks ended, and their own account of it."""

from __future__ import annotations

import functools
import os
import signal
from typing import Any

from .. import channel, protocol, tracebacks
from ..protocol import RESTARTS_VARIABLE

# How launchers say that a rank has failed.
_LAUNCHER_ERRORS = {
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SignalException",
}
_TORCHRUN_CHATTER = ("Sending process", "failed (exitcode", "Received %s death signal", "Terminating process")


def report_exit_statuses(errors: Any) -> None:
    """Only the parent learns for certain how a rank ended, and ranks need not be Python."""
    finish = errors.ProcessFailure.__post_init__

    def finish_and_report(self: Any) -> None:
        finish(self)
        _report_exit(self.pid, self.exitcode, self.local_rank)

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
    _quieten(agent.__name__)
    _quieten("torch.distributed.elastic.multiprocessing.api")


def quieten_spawn(spawn: Any) -> None:
    _quieten(spawn.__name__)


def _quieten(logger: str) -> None:
    """Drop its lines about stopping the other ranks, which blame them."""
    import logging

    logging.getLogger(logger).addFilter(lambda record: not str(record.msg).startswith(_TORCHRUN_CHATTER))


def report_error(error: BaseException) -> bool:
    """Of a process that is no rank. Returns whether the agent's report takes its place."""
    if type(error).__name__ not in _LAUNCHER_ERRORS:
        return False
    _drop_torchruns_handlers()
    if type(error).__name__ == "ProcessExitedException":
        ended: Any = error
        # Older releases call it `pid`.
        _report_exit(getattr(ended, "error_pid", None) or ended.pid, ended.exit_code, ended.error_index)
    message = protocol.LauncherRaised(kind="launcher raised", traceback=tracebacks.of(error))
    return channel.call(message).get("shown", False)


def _report_exit(pid: int, status: int, local_rank: int) -> None:
    channel.call(protocol.Reaped(kind="reaped", pid=pid, status=status, local_rank=local_rank))


def _drop_torchruns_handlers() -> None:
    """They outlast its ranks and raise, so the signal that ends the job would add a traceback."""
    for number in signal.valid_signals():
        if getattr(signal.getsignal(number), "__name__", "") == "_terminate_process_handler":
            signal.signal(number, signal.SIG_DFL)
