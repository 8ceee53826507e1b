"""Keeps secrets out of all that rankup tells of a job, even where a traceback quotes one.

They are known by where they came from: a variable, an option or a URL, of rankup or of any process of the
job. Only free text is masked, so no id, name or number that a program acts on ever changes.
"""

from __future__ import annotations

import contextlib
import functools
import html
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar
from urllib.parse import unquote

from rankup import records
from rankup.agent import open_files
from rankup.inprocess.secret_names import is_secret

T = TypeVar("T")

# Shorter values are switches and counts, and would match all over a report.
_SHORTEST = 6
# A line of a longer secret, such as a private key, may be quoted alone. A longer value goes by its pieces.
_SHORTEST_LINE, _LONGEST = 16, 1024
_MOST_LEARNED = 1024
# The fields of events and reports that hold free text, and those below which all of it is.
_TEXT = {
    *("after", "before", "command", "cost", "decision", "detail", "env", "facts", "lines", "note", "notes"),
    *("reason", "source", "summary", "text", "traceback", "what"),
}
_URL = re.compile(r"://[^\s\"'<>]*")
# The password of a URL's login, or a login that is one long word, as a token is.
_LOGIN = re.compile(r"://(?:[^\s/:@]*:(?!\d+[/\"',])(\S{1,256}?)|([^\s/:@]{16,}))@(?![^\s/@\"',]*@)")
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]+)=([^\s\"'&;#)]+)")
_HEADER = re.compile(r"(?i)(\bBearer |Authorization\W{1,6}(?:Basic|Token) )(?=[a-z]*[^a-z\s])[\w.~+/=-]{12,}")
# A traceback's frames tell causes apart, and a path of source code is no secret.
_FRAME = r'^ *File "[^"\n]*", line \d+, in \S+$'

# By value, the name that stands for it. It is replaced and never changed, since threads read it.
_learned: dict[str, str] = {}


def learn(variables: Iterable[tuple[str, str]], argv: Sequence[str] = ()) -> None:
    global _learned
    _learned = dict(list({**_learned, **dict(_find(variables, argv))}.items())[-_MOST_LEARNED:])


def of_process(pid: int) -> tuple[list[tuple[str, str]], list[str]]:
    """What `learn` takes: the variables and the words that it was started with."""
    variables, argv = (os.fsdecode(open_files.read(pid, name)).split("\0") for name in ("environ", "cmdline"))
    return [each.partition("=")[::2] for each in variables], argv


def scrub(data: Any) -> Any:
    """Text, or JSON data, with each secret in its free text replaced by a name."""
    known = {**_learned, **dict(_find(os.environ.copy().items(), sys.argv))}
    mask = functools.cache(
        functools.partial(_mask, tuple(sorted(known.items(), key=lambda each: -len(each[0]))))
    )

    def walk(item: Any, is_text: bool) -> Any:
        if isinstance(item, str):
            return mask(item) if is_text else item
        if isinstance(item, dict):
            return {key: walk(value, _holds_text(key, is_text)) for key, value in item.items()}
        return [walk(each, is_text) for each in item] if isinstance(item, (list, tuple)) else item

    return walk(data, isinstance(data, str))


def scrubbed(record: T) -> T:
    return records.decode(type(record), scrub(records.encode(record)))


def _holds_text(key: str, in_text: bool) -> bool:
    return key not in ("run folder", "run id") and (in_text or key in _TEXT)


def _mask(known: tuple[tuple[str, str], ...], text: str) -> str:
    def name(match: re.Match[str]) -> str:
        return f"<{known[match.lastindex - 1][1]}>" if match.lastindex else match[0]

    def parameter(match: re.Match[str]) -> str:
        return f"{match[1]}=<secret>" if _is_secret_parameter(match[1]) and match[2][0] != "<" else match[0]

    def login(match: re.Match[str]) -> str:
        return f"{match[0][: match.start(match.lastindex or 0) - match.start()]}<password>@"

    text = _pattern(known).sub(name, text) if known else text
    text = _LOGIN.sub(login, _PARAMETER.sub(parameter, text))
    return _HEADER.sub(r"\1<secret>", text)


@functools.lru_cache(maxsize=2)
def _pattern(known: tuple[tuple[str, str], ...]) -> re.Pattern[str]:
    """One group for each secret."""
    groups = ("".join(map(_however_quoted, re.findall(r"(?s)\\+|.", value))) for value, _ in known)
    return re.compile("|".join([_FRAME, *map("({})".format, groups)]), re.MULTILINE)


def _however_quoted(character: str) -> str:
    """As it is, or as Python, JSON, a shell, a URL or HTML write it, even one inside another."""
    if character.isascii() and character.isalnum():
        return character
    if character[0] == "\\":
        return r"(?:\\{1,64}|(?i:%(?:25)?5c){1,64})"
    data = character.encode(errors="surrogateescape" if "\udc80" <= character <= "\udcff" else "replace")
    escaped = (ascii(character)[1:-1], json.dumps(character)[1:-1], repr(data)[2:-1], html.escape(character))
    shell = {"'": ("'\"'\"'", "'\\''", "''"), '"': ('""',), " ": ("+",)}.get(character, ())
    forms = sorted({character, *escaped, *shell}, key=len, reverse=True)
    # Each layer of quoting may put backslashes before any sign, and doubles those that are there.
    spelled = ("".join(_after_backslashes(each) for each in re.findall(r"(?s)\\?.", form)) for form in forms)
    percent = "".join(f"%(?:25)?{byte:02x}" for byte in data)
    return f"(?:(?i:{percent})|{'|'.join(spelled)})"


def _after_backslashes(piece: str) -> str:
    return piece if piece.isalnum() else rf"\\{{{len(piece) - 1},8}}{re.escape(piece[-1])}"


def _find(variables: Iterable[tuple[str, str]], argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each secret, with its name."""
    for name, value in (*variables, *_options(argv)):
        found = [(value, name)] if is_secret(name) else []
        if "://" in value:
            logins = [match[match.lastindex or 0] for match in _LOGIN.finditer(value)]
            found += [(each, "password") for login in logins for each in (login, unquote(login))]
            parameters = (each for url in _URL.findall(value) for each in _PARAMETER.findall(url))
            found += [(unquote(each), key) for key, each in parameters if _is_secret_parameter(key)]
        for secret, label in found:
            whole = [secret.strip()[start : start + _LONGEST] for start in range(0, len(secret), _LONGEST)]
            lines = [line for line in secret.splitlines() if _SHORTEST_LINE <= len(line) <= _LONGEST]
            yield from ((each, label) for each in (*whole, *lines) if len(each) >= _SHORTEST)


def _options(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`--name value` and `name=value`, also inside the command of `sh -c`. Other words have no name."""
    for before, word in zip(("", *argv), argv, strict=False):
        is_a_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        yield before.lstrip("-") if is_a_value else "", word
        if named := re.fullmatch(r"(?s)[-+]*([\w.-]+)=(.*)", word):
            yield named[1], named[2]
        with contextlib.suppress(ValueError):
            if " " in word and len(inner := shlex.split(word)) > 1:
                yield from _options([each.rstrip(";") for each in inner])


def _is_secret_parameter(name: str) -> bool:
    return is_secret(name) or name.lower().endswith(("sig", "signature"))
