"""Takes off what terminals, log collectors and forums put around the text of a log."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterable, Iterator

Numbered = tuple[int, str]

_BARE_COLOUR = re.compile(r"\[(?:0|[01];\d\d|\d\d)m")
_ESCAPES = re.compile(
    r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|ESC|␛|#033|�)\[[0-9;?]{0,30}[A-Za-z]"
    r"|\x1b[\]_][^\a\x1b\n]{0,300}(?:\a|\x1b\\)|\x1b\(B|" + _BARE_COLOUR.pattern
)
_INVISIBLE = re.compile("[\0\b\ufeff\u200b\xad]+")
_QUOTE = re.compile(r'(?:(?!> File ") {0,3}>(?: |$|(?=>)))+')  # but for Loguru's mark on a frame
_CRI = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+) std(?:out|err) ([FP]) ?")
_ENTITY = re.compile(r"&#?\w{1,8};")  # not the "&copy=1" of a URL, which html.unescape would also take
# Text of these bytes needs no repair, unless it has one of these marks.
_PLAIN = bytes(set(range(32, 127)) - set(b"#&>\\^{")) + b"\n"
_MARKS = ("ESC[", " std")
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE", "line", "text", "data")
_ERROR_KEY = re.compile(r"(?i)(?:^|\.)(?:err(?:or)?|exc(?:eption|_info|_text)|stack_?trace|traceback)$")
_BELOW_ERROR = re.compile(r'(?i)"(?:level|levelname|severity)": ?"(?:debug|info|warn)')


def numbered_lines(first: int, data: bytes) -> list[Numbered]:
    """The lines of `data`, without colour codes or wrappers. Returns break a line but keep its number."""
    text = data.decode(errors="replace")
    if not (data.translate(None, _PLAIN) or _BARE_COLOUR.search(text) or any(map(text.__contains__, _MARKS))):
        return list(enumerate(text.split("\n"), first))
    text = _INVISIBLE.sub("", text)
    text = _ESCAPES.sub("", text).replace("\xa0", " ").replace("&nbsp;", " ").replace("^M\n", "\n")
    if "&gt;" in text or "&quot;" in text or "&#" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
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
        beside = _errors_beside(record, line)
        # structlog's "event" may only name a record whose other fields say what happened.
        for key in (*_MESSAGE_KEYS, "event") if "\n" in beside else _MESSAGE_KEYS:
            if isinstance(message := record.get(key), str):
                message = _ESCAPES.sub("", message + beside).encode(errors="replace").decode()
                # Docker cuts a long line every 16 KiB.
                return message, key != "log" or message.endswith("\n") or len(message) < 4096
    return line, True


def _errors_beside(record: dict[str, object], line: str) -> str:
    """A JSON record's error fields, to follow its message. Below the level ERROR, only its tracebacks."""
    errors = [text for key, text in record.items() if isinstance(text, str) and _ERROR_KEY.search(key)]
    if errors and _BELOW_ERROR.search(line):
        errors = [text for text in errors if "\n" in text]
    # On a line of its own, an error that was only logged would look like the end of a traceback.
    return "".join(("\n" if "\n" in text else ": ") + text for text in errors if text)
