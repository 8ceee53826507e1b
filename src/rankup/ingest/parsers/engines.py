"""The options that vLLM and SGLang list as they start."""

from __future__ import annotations

import re
from collections import deque

from rankup.ingest.quotes import Quote

# SGLang lists all. vLLM lists those that were given, and then each of its engines the main ones.
_GIVEN = "non-default args: "
_OF_AN_ENGINE = "LLM engine (v"  # which it repeats after a fatal error
LISTINGS = (_GIVEN, _OF_AN_ENGINE, "server_args=ServerArgs(", "server_args={")
_OPTION = re.compile(r"[ ({]'?([a-z][a-z\d_]{3,40})(?:=|': )'?(\{|[\w.]{1,40})")


class EngineOptions:
    """The latest listings. They are long, and are read only for advice."""

    def __init__(self) -> None:
        self.listings: deque[Quote] = deque(maxlen=64)

    def at(self, error: Quote) -> dict[str, str]:
        """By their flags, those of the engine that was last started before this line."""
        options: dict[str, str] = {}
        for each in self.listings:
            if error.precedes(each):
                continue
            if _OF_AN_ENGINE not in each.line.body:
                options.clear()
            # A name may come again inside another option's value.
            listed = reversed(_OPTION.findall(each.line.body))
            options |= {f"--{name.replace('_', '-')}": value for name, value in listed}
        return options
