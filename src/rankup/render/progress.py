"""One live line on a terminal's standard error, erased when the work ends. Silent anywhere else."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from rankup.phrases import inert
from rankup.progress import OnProgress
from rankup.render.sheet import terminal_width, write

_QUIET_START = 0.25  # Work that ends sooner shows nothing.
_FRAME = 0.1
_BAR = 20
_ERASE = "\r\x1b[K"


@contextlib.contextmanager
def progress(title: str) -> Iterator[OnProgress]:
    """Give a function that notes how far the work is. It is cheap, and any thread may call it."""
    line = _LiveLine(title, sys.stderr)
    if terminal_width(sys.stderr) is None:
        yield line.update
        return
    finished = threading.Event()
    painter = threading.Thread(target=line.paint_until, args=(finished,), name="progress", daemon=True)
    painter.start()
    try:
        yield line.update
    finally:
        finished.set()
        painter.join()


class _LiveLine:
    def __init__(self, title: str, stream: TextIO) -> None:
        self._title = title
        self._stream = stream
        self._state: tuple[float, float | None, str] = (0, None, "")
        self._started = time.monotonic()

    def update(self, done: float, total: float | None, text: str) -> None:
        self._state = (done, total, text)

    def paint_until(self, finished: threading.Event) -> None:
        if finished.wait(_QUIET_START):
            return
        # A terminal that went away must not disturb the work.
        with contextlib.suppress(OSError, ValueError):
            while not finished.is_set():
                # The cursor is left at the start, so that anything else that is printed covers the line.
                self._paint(f"{_ERASE}\x1b[?7l{self._text()}\x1b[?7h\r")
                finished.wait(_FRAME)
            self._paint(_ERASE)

    def _paint(self, text: str) -> None:
        if self._in_foreground():
            write(text, self._stream)

    def _in_foreground(self) -> bool:
        """A job sent to the background must not scribble over the prompt."""
        try:
            return os.tcgetpgrp(self._stream.fileno()) == os.getpgrp()
        except (AttributeError, OSError):
            return True

    def _text(self) -> str:
        done, total, text = self._state
        parts = [self._title]
        if total:
            share = min(1.0, max(0.0, done / total))
            parts.append(f"[{'=' * round(share * _BAR):<{_BAR}}] {share:4.0%}")
        parts += [f"{time.monotonic() - self._started:.0f} s", text]
        return inert("  ".join(parts))[: (terminal_width(self._stream) or 80) - 1]
