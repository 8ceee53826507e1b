"""rankup's own lines on standard error. A thread writes them, since their reader may stall."""

from __future__ import annotations

import logging
import logging.handlers
import queue
import sys

from rankup.phrases import inert_lines

_log = logging.getLogger("rankup.run")
_waiting: queue.Queue[logging.LogRecord] = queue.Queue()


def start(speak: bool) -> None:
    # Nobody may be reading any more, and that must not end the job.
    logging.raiseExceptions = False
    _log.setLevel(logging.INFO if speak else logging.CRITICAL)
    _log.addHandler(logging.handlers.QueueHandler(_waiting))
    _log.propagate = False
    logging.handlers.QueueListener(_waiting, logging.StreamHandler(sys.stderr)).start()


def say(text: str) -> None:
    _log.info("rankup: %s", "\n".join(inert_lines(text)))


def flush() -> None:
    _waiting.join()
