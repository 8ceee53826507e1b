"""SGLang: each scheduler is a rank. It loops without a pause, with or without a request."""

from __future__ import annotations

from typing import Any

from .. import exceptions, serving
from ..rank import this_process


def watch_schedulers(module: Any) -> None:
    def on_logged(message: str, error: Exception) -> None:
        # It then has its parent kill every process.
        if this_process.is_rank and message.startswith("Scheduler hit an exception"):
            exceptions.report(error)

    scheduler = module.Scheduler
    scheduler.run_batch = serving.counting_steps(scheduler.run_batch)
    scheduler.maybe_sleep_on_idle = serving.noting_rests(scheduler.maybe_sleep_on_idle)
    exceptions.when_logged(module.logger, on_logged)
