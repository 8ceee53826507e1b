"""Restores the line breaks that a program printed, where a copy has added some or lost them.

A line keeps the number that it began on.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rankup.ingest.kinds import is_talk
from rankup.ingest.lines import without_prefixes
from rankup.ingest.phrases import Phrases, shape
from rankup.ingest.repair import Numbered
from rankup.job.failures import EXIT_PREFIX

# No pattern sees more than this at once, which keeps time linear whatever the patterns are.
LONGEST = 2000
_OVERLAP = 200
_LONGEST_REMEMBERED = 400
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_WIDTHS = range(40, 251)
_COMMON_WIDTHS = (72, 80, 100, 120, 132)

# How lines begin. One of these in mid-line shows a lost newline, or two processes writing at once.
_NCCL_IDS = r":(\d{1,8}):\d{1,8} \[-?\d{1,10}\] "
_EXCEPTION = r"(?:[a-z_]\w{0,30}\.){0,8}(?:[A-Z]\w{0,40})?(?:Error|Exception|(?<=\.)\w{0,4}error): "
_LINE_START = (
    rf"(?:\[\d{{4}}-\d\d-\d\d [\d:]{{8}}\] )?\w[\w.-]{{0,63}}{_NCCL_IDS}"
    r"|(?<!\] )(?:NCCL INFO |[\w/]{1,40}\.\w\w?:\d{1,5} (?:NCCL )?WARN )"
    r"|\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std|Traceback \(most recent"
    r"|File [\"“”][^\"”]{1,300}[\"”], line \d"
    r"|\[[WEI]\d{0,4} [\d:. ]{0,20}\w{1,40}\.[ch]pp:|[WEI]\d{4} \d\d:\d\d:\d\d"
    rf"|(?:WARNING|ERROR|INFO):\w{{1,40}}[.:]\w|{_EXCEPTION}|KeyboardInterrupt"
    r"|During handling of the|The above exception was|terminate called |(?:srun|slurmstepd): "
    r"|Root Cause \(first|Failures:|(?:exitcode|rank|host) {1,9}: |# {1,4}Rank {1,4}\d|Last error:"
)
_STARTS_LINE = re.compile(
    rf"\s*(?:{_LINE_START}|\[?\d{{4}}-\d\d-\d\d|#|frame #|[-=*]{{8}}|```|nccl[A-Z]\w{{1,30}}: |\[rank\d+\] "
    r"|(?:[a-z_]\w{0,30}\.){2,8}[A-Z]\w{1,40}Error:$"  # as ChildFailedError, whose last space was trimmed
    r"|\.\. \S+ pid \d|export [A-Z]|\$ )"
)
_STARTS_MID_LINE = re.compile(
    rf"(?<=[\s\])|])(?:{_LINE_START})|\[rank\d+\]:|\[\d+,\d+\]<std|Traceback \(most recent"
    r"|(?<!:\d )(?<!:\d\d )(?<!\d{3} )\[\d{1,2}\] NCCL INFO "
)
# Where a traceback is all on one line, weaker marks count too, even with no space before them.
_FLAT_TRACEBACK = re.compile(r"last\):.{0,40}File .{1,300}, line \d|\", line \d{1,7}, in \S{1,99} +\w")
_STARTS_IN_FLAT_TRACEBACK = re.compile(
    r"(?<!raise )(?<!OutOf)(?:(?:Assertion|NotImplemented|Memory)Error|StopIteration)(?![(:,])"
    rf"|{_STARTS_MID_LINE.pattern}|(?<=\^){_EXCEPTION}|RuntimeError: \[|terminate called "
    r"|(?<![\s.])torch\.distributed\.Dist\w{1,20}Error: "
    r"|(?<=[\s)\]^])(?:[a-z_]\w{0,30}\.){1,8}(?:[A-Z][a-z]{1,20}){2,6}: "
    r"|(?<!: )(?<!:  )(?<!with )\[[\w./-]{0,200}gloo/[\w/]{1,60}\.\w\w?:\d{1,5}\] "
)
_NCCL_MARK = re.compile(_NCCL_IDS)
_COMPLETE = re.compile(
    r'(?:\s*(?:File ".*", line \d+, in \S+|[-=*#]{8,}|[~^]+)'
    r"|.* - (?:Init|Destroy|Abort) (?:START|COMPLETE))\s*$"
)


@dataclass(frozen=True)
class _Wrapping:
    width: int = 0
    at_column: bool = False  # lines of the full width were cut, perhaps through a word
    between_words: bool = False
    plain_to_see: bool = False  # otherwise the long lines may be long by chance


def unwrap(lines: list[Numbered], phrases: Phrases) -> list[Numbered]:
    """Joins the lines of a log that was hard-wrapped, and any two that one of `phrases` runs across."""
    wrapping = _wrapping([text for _, text in lines])
    joined: list[tuple[int, list[str]]] = []
    previous = ""
    for number, text in lines:
        glue = _glue(previous, text, wrapping, phrases) if previous.strip() and text.strip() else None
        if glue is None:
            joined.append((number, [text]))
        else:
            joined[-1][1].append(glue + text)
        previous = text
    return [(number, "".join(parts)) for number, parts in joined]


def _glue(previous: str, text: str, wrapping: _Wrapping, phrases: Phrases) -> str | None:
    """What joins two lines, if the second carries on the first."""
    if text.startswith(EXIT_PREFIX) or previous.rstrip()[-1] in "│╮╯":  # a box fills the terminal
        return None
    if len(previous) == wrapping.width and _ends_a_class_name(previous, text):
        return ""
    if not wrapping.plain_to_see and previous.endswith(".") and re.match(r"[A-Z]\w* ", text):
        return None  # a sentence that is as long as a terminal is wide, by chance
    if wrapping.at_column and len(previous) == wrapping.width:
        return None if _begins_anew_after_cut(previous, text) else ""
    if wrapping.between_words:
        full = _overflows(previous, text, wrapping.width)
    else:  # a space that stood in the last column has often been trimmed
        full = len(previous) == wrapping.width - 1
    if not (full or len(previous) >= _WIDTHS.start) or _begins_anew(previous, text):
        return None
    # Wrapping does not indent, unless it is by hand.
    plainly_wrapped = wrapping.plain_to_see and not text.startswith("  ")
    if full and (plainly_wrapped or _breaks_a_message(previous, text, phrases)):
        return " "
    # A message of its own may begin with a phrase's last words.
    if phrases.run_across(previous, text) and not (re.match(r"[A-Z][a-z]+ ", text) and phrases.in_line(text)):
        return "" if len(previous) == wrapping.width else " "
    return None


def _ends_a_class_name(previous: str, text: str) -> bool:
    """As "Error: " does after "errors.ChildFailed", though it looks like a new line."""
    return bool(re.fullmatch(r"(?:[a-z_]+\.)+[A-Za-z]*", previous) and re.match(r"[A-Z][A-Za-z]*: ", text))


def _breaks_a_message(previous: str, text: str, phrases: Phrases) -> bool:
    if previous.startswith(" ") or previous.endswith((".", "!", "'", '"', ")", "]")):
        return False
    # The job's next line can look the same, and nobody wraps between words at a greater width.
    is_narrow = len(previous) <= max(_COMMON_WIDTHS)
    is_its_tail = is_narrow and text[0].islower() and not re.search(r"\d", text) and phrases.in_line(previous)
    # NCCL ends the line of a communicator with a dash and what became of it.
    goes_on = text[0].islower() or ("NCCL INFO" in previous and "- " in f"{previous[-2:]} {text}")
    return bool(previous.endswith((":", ",")) or is_its_tail or (goes_on and phrases.in_line(text)))


def _begins_anew(previous: str, text: str) -> bool:
    alike = len(text) > 8 and shape(text[:12].encode()) == shape(previous[:12].encode()) != b""
    return alike or bool(_STARTS_LINE.match(text) or _COMPLETE.match(previous)) or _has_prefix(text)


def _has_prefix(text: str) -> bool:
    return len(without_prefixes(text[:LONGEST])) < len(text[:LONGEST])


def _begins_anew_after_cut(previous: str, text: str) -> bool:
    if not (start := _STARTS_LINE.match(text)):
        said = without_prefixes(text[:LONGEST])
        return text[:12] == previous[:12] or (_has_prefix(text) and bool(_STARTS_LINE.match(said)))
    # A cut through a dotted name, or just after a prefix, leaves what looks like a new line.
    in_name = start[0].endswith(": ") and text[0].islower() and re.search(r"\s[A-Za-z.]+$", previous[-60:])
    return not (in_name or "NCCL" in start[0])


def _overflows(previous: str, text: str, width: int) -> bool:
    """Whether the first word of `text` would not have fitted at the end of `previous`."""
    words = text.split(None, 1)
    return bool(previous.strip() and words) and len(previous) + 1 + len(words[0]) >= width


def _wrapping(texts: list[str]) -> _Wrapping:
    # Prose around a paste may be longer than the width, and so may a single word.
    by_length = sorted(texts, key=len, reverse=True)
    width = next((len(text) for text in by_length if " " in text.strip() and not is_talk(text)), 0)
    if width not in _WIDTHS:
        return _Wrapping()
    # Lines that differ only in their numbers are equally long without any wrapping, so they count once.
    full = {
        shape(text.encode()): len(text)
        for text, following in itertools.pairwise(texts)
        if _overflows(text, following, width) and not _begins_anew(text, following)
    }
    nearly = [length for length in full.values() if width - 20 < length <= width]
    exact = nearly.count(width)
    share = exact / len(nearly) if exact > 2 or (exact and width in _COMMON_WIDTHS) else 0
    return _Wrapping(width, share >= 0.35, share < 0.7, len(nearly) > 2)


def split(text: str) -> list[str]:
    """The statements in a line, which may hold several. None is longer than `LONGEST`."""
    if len(text) <= 60 or _is_one_nccl_line(text):
        return [text]
    if len(text) <= _LONGEST_REMEMBERED and text.isascii() and _is_whole(text.encode().translate(_ZEROS)):
        return [text]
    return _statements(text)


@functools.lru_cache(maxsize=4096)
def _is_whole(zeroed: bytes) -> bool:
    """Thousands of ranks print one line with other numbers."""
    return _statements(text := zeroed.decode()) == [text]


def _statements(text: str) -> list[str]:
    if text.startswith(EXIT_PREFIX):  # it may quote an exception
        return [text[:LONGEST]]
    text = _with_hosts_apart(text)
    statements: list[str] = []
    start = 0
    starts = _STARTS_IN_FLAT_TRACEBACK if _FLAT_TRACEBACK.search(text) else _STARTS_MID_LINE
    for match in starts.finditer(text):
        if _has_message(text[start : min(match.start(), start + LONGEST)], text, match):
            statements += _pieces(text[start : match.start()])
            start = match.start()
    return [*statements, *_pieces(text[start:])]


def _is_one_nccl_line(text: str) -> bool:
    """The common case, which is quick to tell."""
    plain = len(text) < 250 and text.count("NCCL ") == 1 and "rror" not in text and "Trace" not in text
    return plain and bool(_NCCL_MARK.search(text, 0, 60))


def _with_hosts_apart(text: str) -> str:
    """Makes "failednode1:7:7 [0]" into "failed node1:7:7 [0]". A process's lines share the host's name."""
    marks = list(_NCCL_MARK.finditer(text)) if "NCCL" in text else []
    if len(marks) < 2:
        return text
    hosts: dict[str, str] = {}  # by process id, backwards
    words = set()
    for mark in marks:
        words.add(word := re.split(r"[^\w.-]", text[max(0, mark.start() - 64) : mark.start()])[-1][::-1])
        hosts[mark[1]] = _common_start(hosts.get(mark[1], word), word)
    shortest = min(hosts.values(), key=len)
    if shortest not in words:  # hosts with one ending, such as a-gpu and b-gpu, and equal process ids
        return text
    pieces, start = [], 0
    for mark in marks:
        host = shortest if hosts[mark[1]].startswith(shortest) else hosts[mark[1]]
        cut = mark.start() - len(host)
        if len(shortest) > 1 and cut > start and not text[cut - 1].isspace() and text[cut - 1] not in ":]":
            pieces.append(text[start:cut])
            start = cut
    return " ".join([*pieces, text[start:]])


def _common_start(one: str, other: str) -> str:
    while not other.startswith(one):
        one = one[:-1]
    return one


def _has_message(before: str, text: str, following: re.Match[str]) -> bool:
    said = without_prefixes(before).strip()
    if following[0].startswith("Traceback") and re.fullmatch(r"[A-Z]\w+", said) and before.endswith("  "):
        return False  # IPython heads a traceback with its class
    if not following[0].endswith(("rror: ", "Exception: ")):
        return bool(said)
    # "failed with: ValueError: ..." goes on, and so does "NCCL WARN Error: ...".
    quoted = text[max(0, following.start() - 3) : following.start()].rstrip().endswith(":")
    goes_on = quoted or following[0] in ("Error: ", "Exception: ")
    return bool(said) and (not goes_on or said.endswith("last):") or said.startswith("File "))


def _pieces(text: str) -> Iterator[str]:
    for start in range(0, max(len(text) - _OVERLAP, 1), LONGEST - _OVERLAP):
        yield text[start : start + LONGEST]
