"""Follows Python's tracebacks, which the ranks of a job print through one another."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass, field

from rankup.ingest.lines import Line
from rankup.ingest.phrases import shape

_FRAME = re.compile(r'File "?[^"]{1,400}"?, line \d|\S{1,300}\.pyx?:\d+ in \S')
_NAME = r"(?:[\w<>]{1,60}\.){0,12}"
_RAISED = re.compile(
    rf"{_NAME}(\w{{1,60}}(?:Error|Exception)|(?<=\.)\w{{0,9}}error|Exception|KeyboardInterrupt"
    r"|StopIteration|(?:(?<=\.exc\.)|(?<=\.errors\.)|(?<=\.exceptions\.))[A-Z]\w{1,60}(?<!Warning))"
    r"(?:\([\w.]{1,60}\))?(?::|$)"  # Ray adds the class that it wraps
)
# Inside a traceback a class may have any name, and a logger's own prefix may stand before it.
_ANY_CLASS = re.compile(
    rf"{_NAME}((?:[A-Z]+[a-z]+){{2,8}}|(?<=\.)\w*(?:[Ee]rror|[Tt]imeout|[A-Z]\w+))(?::|$)"
)
_RAISED_LATER = re.compile(r"(?<=[\s.\]])([A-Z]\w{1,60}(?:Error|Exception)): ")
# Ranks that share an unbuffered stream write a class, its colon and its message in turns.
_REPEATED = re.compile(r"^(\w{1,60}?(?:Error|Exception))\1+$")
_TORN = re.compile(r"(?!AssertionError$)[\w.]*(?:Error|Exception)[: ]*$")
_IGNORED = re.compile(
    r"Exception ignored|--- Logging error|^Record was: |Error in atexit|Invalid HTTP request received"
)
_REPORTED = re.compile(
    r"Exception in thread|(?:Warning|WARNING).{0,300}: ?Traceback|WON'T CONVERT"
    r"|(?i:\b(?:retrying|will retry|falling back|skipping|ignoring|continuing|non-fatal)\b).{0,200}Traceback"
    r"|(?:Unable to|Failed to|Could not) import \S+ Traceback"  # logging.exception() under an optional import
)
_LOGGED_AS_WARNING = re.compile(r"(?:^|[\s\]:])(?:W\d{4} \d\d:|(?:WARNING|DEBUG)\b).{0,200}Traceback")
# torch's loggers put this before each line of a warning, and so before the exceptions that it quotes.
_IN_A_WARNING = re.compile(r"(?:^|\]:)W\d{4} \d\d:[^\]]{0,200}\]|\btorch\.[\w.]{1,80}: \[WARNING\]")
# Inductor logs an error for each kernel that its autotuning passes over, and asyncio one for each client
# that is collected after its loop.
_PASSED_OVER = re.compile(r"E\d{4} \d\d:[^\]]{0,200}select_algorithm\.py:\d+\]|: Event loop is closed$")
# Python prints what is raised under these, and goes on. Clearing away a worker's files on NFS often raises.
_CLEANING_UP = re.compile(r"\bin (?:_run_finalizers|_exitfunc)$|resource_tracker\.py.{1,20} in main$")
# No job depends on the threads that send its metrics or its usage statistics.
_TRACKER = re.compile(r"/(?:wandb|mlflow|tensorboardX?|comet_ml|sentry_sdk)/|/usage_lib\.py")
_DASHBOARD = re.compile(r"/ray/dashboard/(?!modules/job/(?:cli|sdk)|modules/dashboard_sdk).*in <module>")
# An exception that nothing caught has passed through one of these. A caught one begins where it was caught.
_OUTERMOST = re.compile(r"\bin (?:<cell|_run_module_as_main|_?_bootstrap|_wrap\b|spawn_main)")
_OF_THE_MACHINE = re.compile(
    r"(?i)\b(?:cuda|hip|[gnt]pus?|[hnr]ccl|drivers?|rdma|ucx|mpi|peers?|sockets?|connect\w*|ranks?)\b"
    r"|\btimed? ?out\b|\bmemory\b|VISIBLE_DEVICES"
)
# AReaL's launchers raise at every end of the job, and so do hooks that print each exit.
_NO_FAILURE = re.compile(r"SystemExit(?:: 0| ?)$|[\w.]*JobException: Job \S+ JobState\.COMPLETED at")
# Ray catches what a task raises, and prints its frames under this. The caller may then raise it again.
_RAY_TASK = re.compile(r"\bray::\S{1,200} \(pid=")
_FROM_RANK = re.compile(r"last\): \(RANK (\d{1,7})\)")  # torch.distributed.checkpoint
_MOST_LINES = 160
_MOST_SPEAKERS = 2048
_LINES_IN_A_FRAME = 12  # source and markers; other processes' lines may come between


@dataclass(slots=True)
class Traceback:
    """One traceback, as far as it has been printed."""

    lines: list[str] = field(default_factory=list)
    kind: str = ""  # the exception's class, once it has ended
    chained: bool = False  # raised while another was being handled
    survivable: bool = False  # from a thread or in a warning: the process may have gone on
    ignored: bool = False  # Python says that it did, as after an error in a destructor
    caught: bool = False  # it has its heading, and none of the program's outermost frames
    ended_well: bool = False  # in an exception that tells of success
    rank: int | None = None  # that raised it, where another prints it
    since_frame: int = 0

    def lists(self, line: Line) -> bool:
        """Whether `line` is in Rich's box, which shows the source around each frame, and its variables."""
        return line.body.endswith("│") and bool(self.lines) and "last) ─" in self.lines[0]

    @property
    def may_be_a_librarys(self) -> bool:
        """Libraries raise these for faults of the machine too, in words that no rule may know yet."""
        return self.kind in ("RuntimeError", "OSError", "Exception") or "nccl" in self.kind.lower()

    @property
    def is_about_the_machine(self) -> bool:
        """Whether its words are of devices, memory or the network, where the code may not be at fault."""
        is_a_slip = self.kind in ("AttributeError", "TypeError", "NameError") or "Import" in self.kind
        return not (is_a_slip or "NotFound" in self.kind) and bool(_OF_THE_MACHINE.search(self.lines[-1]))

    @property
    def text(self) -> str:
        """As Python printed it. Empty if only the last line is known."""
        return textwrap.dedent("\n".join(self.lines)) if len(self.lines) > 1 else ""


class Tracebacks:
    """The traceback that each process is in."""

    def __init__(self) -> None:
        self._open: dict[object, Traceback] = {}
        self._ended: tuple[object, Traceback] = (None, Traceback())  # the latest, and who printed it
        self._whole: dict[bytes, Traceback] = {}  # by the shape of the last line
        self._ignored: set[bytes] = set()  # the shapes of the exceptions that Python has passed over
        self._skimmed = False
        self._previous = ""

    def is_open(self, line: Line) -> bool:
        """Whether the process that printed `line` is in the middle of one."""
        return line.speaker in self._open

    def observe(self, line: Line) -> Traceback | None:
        """The traceback that `line` is part of. If it is the last line, that has its `kind`."""
        body, previous, self._previous = line.body, self._previous, line.body
        self._skimmed |= line.after_gap
        if line.pid is not None:
            return None
        # A logger's prefix may have been taken for a line of its own.
        with_prefix = f"{previous} {body}" if line.run_on and previous.endswith("]") else line.text
        current = self._open.get(line.speaker)
        if line.after_gap and current and len(current.lines) == 1:  # a heading that was read alone
            del self._open[line.speaker]
            current = None
        if body.startswith(("During handling of the above", "The above exception was the direct")):
            self._chain(line)
            return None
        if "Traceback (most recent" in body:
            if not current or current.lines:
                current = self._begin(line)
            current.ignored |= bool(_IGNORED.search(f"{previous} {body}"))
            reported = _REPORTED.search(f"{previous} {body}") or _LOGGED_AS_WARNING.search(with_prefix)
            current.survivable |= current.ignored or bool(reported)
            current.rank = int(relayed[1]) if (relayed := _FROM_RANK.search(body)) else None
            current.caught = True
        elif (", line " in body or ".py" in body) and _FRAME.search(body) and not _RAISED.match(body):
            current = current or self._begin(line)
            current.since_frame = 0
            current.caught |= _is_where_it_was_caught(line, current) or bool(_RAY_TASK.search(previous))
            current.caught &= not _is_outermost(body, first=len(current.lines) == 1)
            cleans_up = len(current.lines) == 1 and _CLEANING_UP.search(body)
            torchrun_is_done = current.caught and body.endswith("in _exit_barrier")
            # Ray prints the end of its dashboard's log, and starts without one.
            if cleans_up or torchrun_is_done or _DASHBOARD.search(body):
                current.ignored = current.survivable = True
            # Where a child runs a program that a model wrote, its errors are that program's.
            current.caught |= 'File "<string>"' in body and any(
                "exec(" in each for each in current.lines[-2:]
            )
            current.ignored |= current.survivable and bool(_TRACKER.search(body))
        elif current and current.lists(line):
            current.since_frame = 1
            if not body.startswith("❱"):  # the frame's own line
                return current
        elif _NO_FAILURE.match(body):
            current = self._open.pop(line.speaker, None) or Traceback()
            current.ended_well = current.survivable = True
        elif kind := _exception_class(line, current):
            current = self._open.pop(line.speaker, None) or Traceback()
            if whole := self._in_place_of(current, line):
                return whole
            current.kind = _REPEATED.sub(r"\1", kind)
            current.caught |= "x across cluster]" in line.text  # Ray has left out its heading, as a repeat
            if current.caught or not current.lines:
                current.ignored |= bool(
                    _PASSED_OVER.search(f"{previous} {body}" if line.run_on else line.text)
                )
            self._compare_with_ignored(current, body)
            current.survivable |= current.ignored or bool(_IN_A_WARNING.search(with_prefix))
            self._ended = (line.speaker, current)
        elif not current:
            return None
        else:
            current.since_frame += 1
            if current.since_frame > _LINES_IN_A_FRAME:
                del self._open[line.speaker]
                return None
        current.lines.append(line.message[: 1000 if current.kind else 400])
        if len(current.lines) > _MOST_LINES:  # the job's own frames come first, and the error's last
            current.lines[_MOST_LINES // 2 : _MOST_LINES // 2 + 2] = ["  ..."]
        return current

    def _in_place_of(self, ended: Traceback, last: Line) -> Traceback | None:
        """Skimming leaves out the start of a repeat, so the one that was last read whole stands for it."""
        key = shape(last.text.encode(errors="replace"))
        if not ended.lines or "Traceback (most recent" not in ended.lines[0]:
            return self._whole.get(key) if self._skimmed else None
        if key in self._whole or len(self._whole) < _MOST_SPEAKERS:
            self._whole[key] = ended
        return None

    def _compare_with_ignored(self, ended: Traceback, last: str) -> None:
        """Processes without prefixes tear each other's tracebacks. A repeat may lack the telling frame."""
        key = shape(last.encode(errors="replace"))
        if key in self._ignored:
            ended.ignored |= not any(_is_outermost(each, first=True) for each in ended.lines)
        elif ended.ignored and len(self._ignored) < _MOST_SPEAKERS:
            self._ignored.add(key)

    def _chain(self, line: Line) -> None:
        """What was said before the first traceback of a chain holds for them all."""
        begun, (speaker, ended) = self._begin(line), self._ended
        begun.chained = True
        if speaker == line.speaker:
            begun.ignored, begun.survivable = ended.ignored, ended.survivable

    def _begin(self, line: Line) -> Traceback:
        if len(self._open) >= _MOST_SPEAKERS:
            del self._open[next(iter(self._open))]
        self._open[line.speaker] = Traceback()
        return self._open[line.speaker]


def raises(body: str) -> bool:
    """Whether a line of source code is a statement that raises."""
    return body.startswith(("raise ", "assert "))


def lost_its_message(body: str) -> bool:
    """Whether an exception's line has nothing but classes and colons."""
    return bool(_TORN.match(body))


def _is_where_it_was_caught(frame: Line, current: Traceback) -> bool:
    """Loguru shows the callers too, and marks that frame. In a quoted paste, every frame has the mark."""
    return '> File "' in frame.text and any(each.startswith("  File") for each in current.lines)


def _is_outermost(frame: str, *, first: bool) -> bool:
    """A package's <module> further in is an import. `python -c` and pip's builds are seldom the job."""
    is_the_job = '"<string>"' not in frame and "/pip-" not in frame and (first or "-packages" not in frame)
    return bool(_OUTERMOST.search(frame)) or (is_the_job and "in <module>" in frame)


def _exception_class(line: Line, current: Traceback | None) -> str:
    if raised := _RAISED.match(line.body):
        return raised[1]
    if not current or line.body.startswith(("raise ", "except ")):
        return ""
    # Cython's frames have no source under them.
    after_source = current.since_frame or line.run_on or ": " in line.body
    if after_source and not line.message.startswith("   ") and (raised := _ANY_CLASS.match(line.body)):
        return "" if raised[1].endswith(("Warning", "Exit")) else raised[1]
    return raised[1] if (raised := _RAISED_LATER.search(line.body)) else ""
