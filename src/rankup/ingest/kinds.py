"""Tells a program's output from what only looks like it: source listings, shell commands and talk."""

from __future__ import annotations

import re

from rankup.ingest.lines import Line, LineKind

_LONGEST_TALK = 2000
_PERSONAL = re.compile(
    r"\b(?:I|[Mm]y|[Aa]ny(?:one|body| ideas?)|[Tt]hanks?|Hi|Hello|[Ww]e (?:tried|use|have))\b[ ',!]"
    r"|^(?:Is|Could|Can|How|Why|What|Does|Maybe|Did|Have) .*\?\s*$|^(?:@[\w-]+|Same (?:here|issue|problem))\b"
    r"|^(?:(?:Also|Already) tried|Tried (?!to ))|^(?:EDIT|Edit|UPDATE|Update): "
)
_MACHINE = re.compile(r"Error:|WARN|ERROR|NCCL INFO|\.[ch](?:c|pp):\d|^\s*\[|Hello (?:from|[Ww]orld)")
# vLLM and SGLang log their prompts and answers, which may be about any error.
_REQUEST = re.compile(
    r"(?:Received request|Request|Generated response) \S+(?: \w+)?: (?:prompt|output)"
    r"|(?:Receive|Finish): obj="
)

_PROMPT = (
    r"(?:\([\w./-]+\) ?){0,3}"
    r"(?:\[?[\w.-]{1,64}@[\w.-]{2,64}[: ][^$#%]{0,200}(?:[$#]| %)|(?:ba)?sh-[\d.]+[$#]|[$❯]|\++) "
)
_LAUNCHER = (
    r"(?:\S*/)?(?:torchrun|accelerate launch|deepspeed|mpirun|mpiexec|horovodrun|srun|sbatch|python[\d.]*"
    r"|rankup run|docker run|bash|sh) +(?:-|\S+\.(?:py|sh|sbatch)\b)"
)
_ASSIGNMENT = r"[A-Z][A-Z\d_]+=\S* +"
_COMMAND = re.compile(rf"{_PROMPT}|(?:export|unset) [A-Z][A-Z\d_]+\b|!?(?:{_ASSIGNMENT})*{_LAUNCHER}")
_LAUNCH = re.compile(rf"(?:^!?| ){_LAUNCHER}")

# No program prints these as messages.
_STATEMENT = re.compile(
    r"(?:async )?def \w+\(|class \w+(?:\(.*\))?:$|import [\w.]+(?:$|,| as | #)|from [\w.]+ import [\w(*]"
    r"|(?:try|else|finally):$|except\b.*:$|(?:if|elif|while|with) .*[\w)\]\"']:$|for [\w, ()]+ in .*:$"
    r"|(?:print\w*|log(?:ger|ging)?\.\w+|warnings\.warn)\(|@\w+[.(]|#!/|#SBATCH|#include|(?:❱ )?\d+ │"
    r"|(?:if|elif|else|except|for|try)\b.{0,300}[:;] ?(?:raise [A-Z]|(?:print|log\w*)\()"
)
# These are code where code surrounds them.
_EXPRESSION = re.compile(
    r"(?:raise|assert|return|yield|del|global|pass|break|continue)\b|#|[rfb]?[\"']|[)\]}]"
    r"|[\w.\[\]\"', ]{1,80}(?:: [\w\[\]., |]{1,40})? [-+*/|]?= |[A-Za-z_][\w.]*\((?!\): )|\w+=\S.*,$"
)
# A log may be pasted with an indent, straight after code.
_LOGGED = re.compile(
    r"[\w.]+(?:Error|Exception): |File \"|\[(?:[WEI]\d* |\d{4}-)|[WEI]\d{4} |.*\bNCCL (?:WARN|INFO) "
)
_OPENS_DOCSTRING = re.compile(r'r?"""\w[^"]*$')
_LONGEST_DOCSTRING = 100


def is_talk(text: str) -> bool:
    """Whether a person wrote this around a pasted log. Their guesses are not evidence."""
    return len(text) < _LONGEST_TALK and not _MACHINE.search(text) and bool(_PERSONAL.search(text))


def is_launch(command: str) -> bool:
    """Whether a shell command starts a job."""
    return bool(_LAUNCH.search(command))


def _printer(line: Line) -> object:
    """A time stamp names no speaker, but tells a log's lines from code that has none."""
    return line.speaker, len(line.text) > len(line.message.strip())


def _indent(line: Line) -> int:
    return len(line.message) - len(line.message.lstrip())


class Classifier:
    """Follows the lines that are outside tracebacks. Many scripts log their own source before they start."""

    def __init__(self) -> None:
        self._listing: object = None  # who is printing source
        self._margin = 0  # how far its first line is indented
        self._warned = False
        self._docstring = 0  # the lines that an open one may still take

    def kind(self, line: Line) -> LineKind:
        """What the next line is."""
        body = line.body
        after_warning, self._warned = self._warned or body.startswith("warnings."), "Warning: " in body
        if line.pid is not None or "Traceback (most recent" in body:
            self._listing, self._docstring = None, 0
            return LineKind.OUTPUT
        if self._listing == _printer(line) and self._continues_listing(line):
            return LineKind.SOURCE
        self._listing, self._docstring, self._margin = None, 0, _indent(line)
        if _OPENS_DOCSTRING.match(body) and not _MACHINE.search(body):
            self._listing, self._docstring = _printer(line), _LONGEST_DOCSTRING
            return LineKind.SOURCE
        if _STATEMENT.match(body) and not line.run_on:
            # Python quotes a single line under each warning.
            self._listing = None if after_warning else _printer(line)
            return LineKind.SOURCE
        if _COMMAND.match(body):
            return LineKind.COMMAND
        return LineKind.TALK if is_talk(line.text) or _REQUEST.match(body) else LineKind.OUTPUT

    def _continues_listing(self, line: Line) -> bool:
        body = line.body
        if (body.count('"""') + body.count("'" * 3)) % 2:
            self._docstring = 0 if self._docstring else _LONGEST_DOCSTRING
            return True
        if self._docstring:
            self._docstring -= 1
            return True
        if body.startswith("#") and ("Rank" in body or "busbw" in body or "bounds" in body):
            return False  # nccl-tests
        is_indented = _indent(line) >= self._margin + 2 and not _LOGGED.match(body)
        return is_indented or bool(_STATEMENT.match(body) or _EXPRESSION.match(body))
