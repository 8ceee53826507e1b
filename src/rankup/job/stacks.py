"""Frames of Python code. A stack has the innermost frame last."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Calls that hold a collective, though their names do not say so.
HiddenIn = Literal["", "full_tensor", "checkpoint"]

# Python itself, torch, and rankup's parts inside a rank: none of them is where a user looks.
_LIBRARY = re.compile(
    r"^<|/lib(64)?/python3\.\d+t?/(?!site-packages|dist-packages)|-packages/torch/"
    r"|/typing_extensions\.py$|/rankup/(backend|inprocess)/"
)


@dataclass(frozen=True)
class Frame:
    """`source` is the text of the line, which only a stack's innermost frame has."""

    file: str
    line: int
    function: str
    source: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def is_users(self) -> bool:
        return _is_users(self.file)


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    return not _LIBRARY.search(file)


def users_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code, else the innermost."""
    return next((frame for frame in reversed(frames) if frame.is_users), frames[-1] if frames else None)


def hidden_in(frames: Sequence[Frame]) -> HiddenIn:
    for frame in frames:
        if frame.function == "full_tensor" and "/torch/distributed/" in frame.file:
            return "full_tensor"
        if "/torch/distributed/checkpoint/" in frame.file:
            return "checkpoint"
    return ""
