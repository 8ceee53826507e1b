"""Keeps the environment's secrets out of reports, even where a traceback quotes one."""

from __future__ import annotations

import os
import re
from typing import Any

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ|S)|SECRET|PASSW|CREDENTIAL|(?<![A-Z])(API|ACCESS|PRIVATE)?_?KEY(?![A-Z])|_AUTH\b"
)
# Shorter values are switches and counts, and would match all over a report.
_SHORTEST = 6
_VOCABULARY = {"cause", "confidence", "hidden_in", "how", "kind", "outcome", "state", "status", "type"}


def scrub(data: Any) -> Any:
    """JSON data with each secret value replaced by the name of its variable."""
    found = {value: name for name, value in os.environ.items() if _is_secret(name, value)}
    if not found:
        return data
    pattern = re.compile("|".join(map(re.escape, sorted(found, key=len, reverse=True))))

    def walk(item: Any) -> Any:
        if isinstance(item, str):
            return pattern.sub(lambda match: f"<{found[match[0]]}>", item)
        if isinstance(item, dict):
            # The closed vocabulary stays, even if a password happens to be one of its words.
            return {key: value if key in _VOCABULARY else walk(value) for key, value in item.items()}
        return [walk(each) for each in item] if isinstance(item, (list, tuple)) else item

    return walk(data)


def are_set() -> bool:
    return any(_is_secret(name, value) for name, value in os.environ.items())


def _is_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST and bool(_SECRET_NAME.search(name.upper()))
