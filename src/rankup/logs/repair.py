"""Undoes what terminals, log collectors, mail and forums do to a log.

Each step maps numbered lines to numbered lines, and a line keeps the number that it began on.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from rankup.logs.lines import without_prefixes

Numbered = tuple[int, str]

# No pattern sees more than this at once, which keeps time linear whatever the patterns are.
LONGEST = 2000
_OVERLAP = 200

_ESCAPES = re.compile(
    r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|ESC|␛|#033|�)\[[0-9;?]{0,30}[A-Za-z]"
    r"|\x1b\][^\a\x1b\n]{0,300}(?:\a|\x1b\\)|\x1b\(B|\[(?:0|[01];\d\d|\d\d)m"
)
_INVISIBLE = re.compile("[\0\b\ufeff\u200b\xad]+")
_QUOTE = re.compile(r"(?: {0,3}>(?: |$|(?=>)))+")
_CRI = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) std(?:out|err) ([FP]) ?")
_ENTITIES = {"&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'", "&#x27;": "'", "&amp;": "&"}
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE", "line", "text", "data")

# How lines begin. One of these in mid-line shows a lost newline, or two processes writing at once.
_LINE_START = (
    r"(?:\[\d{4}-\d\d-\d\d [\d:]{8}\] )?[A-Za-z0-9][\w.-]{0,63}:\d{1,8}:\d{1,8} \[-?\d+\] (?=\S+ (?:\S+ )?(?:NCCL|WARN)|NCCL|INFO)"
    r"|\[(?:rank|default)\d+\]:|\[\d+,\d+\]<std|Traceback \(most recent|File [\"“][^\"”]{1,300}[\"”], line \d"
    r"|\[[WEI]\d{0,4} [\d:. ]{0,20}\w+\.[ch]pp:|[WEI]\d{4} \d\d:\d\d:\d\d|(?:WARNING|ERROR|INFO):\w+[.:]\w"
    r"|(?:[a-z_]\w{0,30}\.){0,8}(?:[A-Z]\w{0,40})?(?:Error|Exception): |KeyboardInterrupt"
    r"|During handling of the|The above exception was|terminate called |(?:srun|slurmstepd): "
    r"|Root Cause \(first|(?:exitcode|rank|host) +: |# +Rank +\d|Last error:"
)
_STARTS_LINE = re.compile(rf"\s*(?:{_LINE_START}|\[\d{{4}}-\d\d-|\d{{4}}-\d\d-\d\d|#|frame #|[-=*]{{8}}|```)")
_STARTS_MID_LINE = re.compile(rf"(?<=[\s\])|])(?:{_LINE_START})|\[rank\d+\]:|Traceback \(most recent")
_NCCL_MARK = re.compile(r":\d+:\d+ \[-?\d+\] ")


def numbered_lines(first: int, data: bytes) -> list[Numbered]:
    """The lines of `data`, without colour codes or wrappers. Returns break a line but keep its number."""
    text = _INVISIBLE.sub("", data.decode(errors="replace"))
    text = _ESCAPES.sub("", text)
    if "&gt;" in text or "&quot;" in text or "&#" in text:
        for entity, character in _ENTITIES.items():
            text = text.replace(entity, character)
    if "\n" not in text.rstrip("\n"):  # classic Mac line ends
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines: Iterable[Numbered] = enumerate(text.split("\n"), first)
    if '{"' in text or " std" in text:
        lines = _unwrapped_records(lines)
    return [
        (number, part[quote.end() :] if (quote := _QUOTE.match(part)) else part)
        for number, line in lines
        for part in (line.rstrip("\r").split("\r") if "\r" in line else (line,))
    ]


def _unwrapped_records(lines: Iterable[Numbered]) -> Iterator[Numbered]:
    """Takes messages out of JSON lines and Kubernetes' files, joining those that were cut in parts."""
    parts: list[str] = []
    begun = 0
    for number, line in lines:
        message, whole = _record(line)
        begun = begun if parts else number
        parts.append(message)
        if whole:
            yield from ((begun, part) for part in "".join(parts).removesuffix("\n").split("\n"))
            parts.clear()
    if parts:
        yield begun, "".join(parts)


def _record(line: str) -> tuple[str, bool]:
    if cri := _CRI.match(line):
        return line[cri.end() :], cri[1] == "F"
    if line.startswith("{"):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return line, True
        for key in _MESSAGE_KEYS:
            if isinstance(message := record.get(key), str):
                message = _ESCAPES.sub("", message).encode(errors="replace").decode()
                # Docker cuts a long line every 16 KiB.
                return message, key != "log" or message.endswith("\n") or len(message) < 4096
    return line, True


def unwrap(lines: list[Numbered]) -> list[Numbered]:
    """Joins the lines of a log that was hard-wrapped, at a column or between words."""
    width, at_column = _wrapping(lines)
    if not width:
        return lines
    joined: list[tuple[int, list[str]]] = []
    previous = ""
    for number, text in lines:
        full = len(previous) == width if at_column else _overflows(previous, text, width)
        trimmed = at_column and len(previous) == width - 1  # a space stood in the last column
        if (full or trimmed) and text.strip() and not _begins_anew(previous, text, at_column):
            joined[-1][1].append(text if at_column and full else f" {text}")
        else:
            joined.append((number, [text]))
        previous = text
    return [(number, "".join(parts)) for number, parts in joined]


def _begins_anew(previous: str, text: str, at_column: bool) -> bool:
    start = _STARTS_LINE.match(text)
    # A cut through "ValueError: " or a dotted name leaves what looks like the start of an exception.
    cut_name = (
        at_column
        and start
        and start[0].endswith(": ")
        and re.search(r"(?:^|\s|: ?)[A-Za-z.]+$", previous[-60:])
    )
    return bool(start) and not (cut_name and text[0].islower())


def _overflows(previous: str, text: str, width: int) -> bool:
    word = text.split(None, 1)[0] if text.strip() else ""
    return width // 4 < len(previous) <= width < len(previous) + 1 + len(word) + 1


def _wrapping(lines: list[Numbered]) -> tuple[int, bool]:
    """The width that the lines were wrapped to, or 0; and whether that cut through words."""
    texts = [text for _, text in lines]
    pairs = [pair for pair in zip(texts, texts[1:], strict=False) if pair[1].strip()]
    carried_on = [(text, following) for text, following in pairs if not _STARTS_LINE.match(following)]
    lengths = Counter(len(text) for text, _ in carried_on if 40 <= len(text) <= 250)
    if not lengths:
        return 0, False
    # A few lines of prose around a paste may be longer than the width.
    longest = max((len(text) for text in texts if not is_prose(text)), default=0)
    near = [text for text, following in carried_on if _overflows(text, following, longest)]
    exact = lengths[longest]
    if not 40 <= longest <= 250 or (len({text[-12:] for text in near}) < 2 and (longest > 132 or not near)):
        return 0, False
    return longest, exact >= 0.6 * len(near) and (exact > 1 or longest % 10 == 0 or longest in (72, 132))


_PERSONAL = re.compile(
    r"\b(?:I|[Mm]y|[Aa]ny(?:one|body| ideas?)|[Tt]hanks?|Hi|Hello|[Ww]e (?:tried|use|have))\b[ ',!]|\w\?\s*$"
)
_MACHINE = re.compile(r"Error:|WARN|ERROR|NCCL INFO|\.[ch](?:c|pp):\d|^\s*\[")


def is_prose(text: str) -> bool:
    """Whether a person wrote this around a pasted log. Their guesses are not evidence."""
    return len(text) < LONGEST and bool(_PERSONAL.search(text)) and not _MACHINE.search(text)


def split(text: str) -> Iterator[str]:
    """The statements in a line that holds several, each no longer than `LONGEST`."""
    start = 0
    if len(text) > 60 and not _is_one_nccl_line(text):
        for match in _STARTS_MID_LINE.finditer(text):
            if _has_message(text[start : match.start()], match[0]):
                yield from _pieces(text[start : match.start()])
                start = match.start()
    yield from _pieces(text[start:])


def _is_one_nccl_line(text: str) -> bool:
    """The common case, which is quick to tell."""
    return (
        len(text) < 200
        and text.count("NCCL") == 1
        and "rror" not in text
        and "Trace" not in text
        and bool(_NCCL_MARK.search(text, 0, 60))
    )


def _has_message(before: str, following: str) -> bool:
    said = without_prefixes(before[:LONGEST]).strip()
    # "failed with: ValueError: ..." goes on, and so does "Last error: Error: ...".
    quotes_an_error = following.endswith(("Error: ", "Exception: ")) and (
        said.endswith(":") or following in ("Error: ", "Exception: ")
    )
    return bool(said) and (not quotes_an_error or said.endswith("last):") or said.startswith("File "))


def _pieces(text: str) -> Iterator[str]:
    for start in range(0, max(len(text) - _OVERLAP, 1), LONGEST - _OVERLAP):
        yield text[start : start + LONGEST]
