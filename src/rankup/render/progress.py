"""One live line on a terminal's standard error, erased when the work ends. Silent anywhere else."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rankup.phrases import inert
from rankup.progress import OnProgress
from rankup.render.sheet import terminal_width

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

# Work that ends sooner shows nothing, and is spared the import of rich.
_QUIET_START = 0.25
_BAR = 20


@dataclass
class _ProgressLine:
    title: str
    state: tuple[float, float | None, str] = (0, None, "")
    started: float = field(default_factory=time.monotonic)

    def update(self, done: float, total: float | None, text: str) -> None:
        self.state = (done, total, text)

    def __rich__(self) -> Text:
        from rich.text import Text

        done, total, text = self.state
        parts = [self.title]
        if total:
            share = min(1.0, max(0.0, done / total))
            parts.append(f"[{'=' * round(share * _BAR):<{_BAR}}] {share:4.0%}")
        parts += [f"{time.monotonic() - self.started:.0f} s", text]
        return Text(inert("  ".join(parts)), no_wrap=True, overflow="crop")


@contextlib.contextmanager
def progress(title: str) -> Iterator[OnProgress]:
    """Give a function that notes how far the work is. It is cheap, and any thread may call it."""
    line = _ProgressLine(title)
    if terminal_width(sys.stderr) is None or not _in_foreground():
        yield line.update
        return
    with contextlib.ExitStack() as display:
        timer = threading.Timer(_QUIET_START, lambda: display.enter_context(_live(line)))
        timer.start()
        try:
            yield line.update
        finally:
            timer.cancel()
            timer.join()
            # A terminal that went away must not cost the work's result.
            with contextlib.suppress(OSError):
                display.close()


def _live(line: _ProgressLine) -> Live:
    """What else is printed to standard error meanwhile appears above the line."""
    from rich.console import Console
    from rich.live import Live

    class ForegroundLive(Live):
        def refresh(self) -> None:
            if _in_foreground():
                super().refresh()

    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
    return ForegroundLive(line, console=console, transient=True, refresh_per_second=10, redirect_stdout=False)


def _in_foreground() -> bool:
    """A job sent to the background must not scribble over the prompt."""
    try:
        return os.tcgetpgrp(2) == os.getpgrp()
    except (AttributeError, OSError):
        return True
