"""The native stack that a signal handler prints as a process crashes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from rankup.ingest.lines import Line
from rankup.ingest.quotes import Quote, Quoter

# The handlers of UCX, Open MPI, Abseil (in Ray) and TVM's FFI (in vLLM and SGLang).
_HEADINGS = ("==== backtrace", "*** Process received signal", "received at time=", "Segfault encountered")
_FRAME = re.compile(r'^\d{1,2} (?:0x|/)|\[ ?\d{1,2}\] /|@ 0x|^File "[^"]*(?<!\.py)", line \d')
_LIBRARY = re.compile(r"/([\w+-]{1,80})[\w.-]{0,80}\.so\b")
_NCCL_FUNCTION = re.compile(r"\bp?nccl[A-Z]\w")
# The handler itself, and what only runs on behalf of its caller.
_BYSTANDERS = re.compile(
    r"lib(?:c|m|ucs|pthread|gcc_s|stdc\+\+|cuda|cudart|amdhip64|open-pal|tvm_ffi)(?:-|$)"
)
_MOST_LINES = 12  # other processes print theirs in between
_MOST_SOURCES = 1024


@dataclass
class Backtrace:
    """Its innermost frames. `library` is the first that is no bystander, and `quote` shows it."""

    lines_left: int = _MOST_LINES
    frames: list[str] = field(default_factory=list)
    library: str = ""
    quote: Quote | None = None


class Backtraces:
    def __init__(self, quoter: Quoter) -> None:
        self._quoter = quoter
        self.first: dict[str, Backtrace] = {}  # by source

    def observe(self, line: Line) -> None:
        """Learn from a line that is not NCCL's."""
        if not (trace := self.first.get(line.source)):
            is_heading = any(map(line.body.__contains__, _HEADINGS))
            # Abseil's handler prints one for SIGTERM too, whenever Ray ends a worker.
            if is_heading and "SIGTERM" not in line.body and len(self.first) < _MOST_SOURCES:
                self.first[line.source] = Backtrace()
            return
        if not trace.lines_left:
            return
        trace.lines_left -= 1
        if _FRAME.search(line.body):
            trace.frames.append(line.body)
            named = _LIBRARY.search(line.body)
            library = named[1] if named else "libnccl" if _NCCL_FUNCTION.search(line.body) else ""
            if library and not (trace.library or _BYSTANDERS.match(library)):
                trace.library, trace.quote = library, self._quoter.quote()
