"""A report that can be shared: hosts, users, paths and addresses replaced, each always by the same alias.

There are two passes over the report's text. The first learns the names of hosts and users from the places
where nothing else can stand (`names`). The second replaces them wherever they appear, together with
whatever has the shape of a path (`paths`) or an address (`addresses`). It is one scan, so an alias is never
taken for a name. Aliases count up in order of appearance, so unlike hashes they cannot be reversed.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from rankup.render.redact import addresses, paths
from rankup.render.redact.names import PUBLIC_SITE, Aliases, Names
from rankup.render.wording import RUN_DIRECTORY
from rankup.report import Report

NOTE = "hosts, users, directories and addresses are aliases; addresses that shared a subnet still do"

# Fields that hold rankup's own vocabulary, which programs match on.
_VOCABULARY = {
    "status",
    "cause",
    "confidence",
    "kind",
    "outcome",
    "transport",
    "backend",
    "collective",
    "dtype",
}
# A colour code ends in a letter, which would hide the start of the word that follows it.
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SECRET_NAME = r"(?i:token|secret|passw(?:or)?d|(?:api|access|secret)[_-]?key)"
_SECRET = (
    rf"(?P<secret_name>{_SECRET_NAME}=|(?<=-){_SECRET_NAME} +(?!-)|\bBearer )[\"']?[^\s\"',]+[\"']?"
    r"|\b(?:hf_|ghp_|sk-)[A-Za-z0-9_-]{20,}"
)
_URL = (
    r"(?P<scheme>\b[a-z][a-z0-9]{1,7}://)(?P<login>[^\s/@]{1,200}@)?(?P<site>[\w.-]+)"
    r"(?P<page>(?::\d+)?/[^\s\"'<>)]*)?"
)
_PUBLIC_URL = re.compile(rf"https?://(?:{PUBLIC_SITE}(?![\w.@-])|github\.com/(?:NVIDIA|pytorch|ROCm|aws)/)")


def redact(report: Report) -> Report:
    # The snapshots of `attach` are raw data, which nobody reads before sharing a report.
    report = _map_text(replace(report, snapshots=()), lambda text, _: _COLOUR.sub("", text))
    names = Names(report)
    _map_text(report, functools.cache(names.learn))
    hidden: Report = _map_text(report, functools.cache(_Redactor(names).field))
    return replace(hidden, facts={**hidden.facts, "redacted": NOTE})


def _map_text(value: Any, change: Callable[[str, str], str], label: str = "") -> Any:
    """Rebuild `value` with `change(text, label)` for each string. The label is its field's or fact's name."""
    if isinstance(value, str):
        return change(value, label)
    if isinstance(value, (tuple, list)):
        return tuple(_map_text(item, change, label) for item in value)
    if hasattr(value, "items"):
        return {change(key, ""): change(item, key) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        fixed = _VOCABULARY | {"command"} if isinstance(value, Report) else _VOCABULARY
        free = (field.name for field in fields(value) if field.name not in fixed)
        return replace(value, **{name: _map_text(getattr(value, name), change, name) for name in free})
    return value


class _Redactor:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._aliases = Aliases()
        self._addresses = addresses.Addresses(self._aliases)
        self._paths = paths.Paths(self._aliases, self._words_in)
        words = rf"(?P<address>{addresses.PATTERN})|(?P<name>{names.pattern()})"
        self._words = re.compile(words)
        self._anything = re.compile(
            rf"(?P<secret>{_SECRET})|(?P<url>{_URL})|(?P<path>{paths.PATTERN})|{words}"
        )

    def field(self, text: str, label: str) -> str:
        if re.search(rf"{_SECRET_NAME}$", label):
            return "(secret)"
        if label in ("source", RUN_DIRECTORY) and paths.is_rooted(text):
            return self._paths.hide(text)
        return self._anything.sub(functools.partial(self._hide, label), text)

    def _words_in(self, text: str) -> str:
        return self._words.sub(functools.partial(self._hide, ""), text)

    def _hide(self, label: str, match: re.Match[str]) -> str:
        text = match[0]
        if match.lastgroup == "secret":
            return (match["secret_name"] or "") + "(secret)"
        if match.lastgroup == "url":
            return text if _PUBLIC_URL.match(text) else self._hide_url(match)
        if match.lastgroup == "path":
            return self._paths.hide(text)
        if match.lastgroup == "address":
            before = match.string[max(0, match.start() - 24) : match.start()] or label
            return self._addresses.hide(text, before)
        return self._names.hide(text)

    def _hide_url(self, match: re.Match[str]) -> str:
        port, slash, page = (match["page"] or "").partition("/")
        login = "(secret)@" if match["login"] else ""
        return match["scheme"] + login + self._words_in(match["site"]) + port + self._paths.hide(slash + page)
