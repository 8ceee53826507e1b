"""Exceptions as text: one that has ended a process, and one that is still on its way up."""

from __future__ import annotations

import os

from . import counters, protocol, recorders, stacks
from .threads import current_exception

_LIMIT = 12_000
_LONGEST_CHAIN = 32
_HERE = os.path.dirname(__file__)


def of(error: BaseException) -> str:
    """As Python would print it without rankup."""
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{_HERE}'))
    if len(text) > _LIMIT:
        text = f"{text[: _LIMIT // 2]}\n  [...]\n{text[-_LIMIT // 2 :]}"
    return text


def being_handled(thread: int) -> protocol.Handling | None:
    """The exception for which a thread is in a `finally`, `except` or `__exit__`."""
    error = current_exception(thread)
    frames = list(stacks.walk(thread)) if error is not None else []
    # The clean-up may be handling exceptions of its own, further in.
    outermost, depth = None, -1
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        caught_in = error.__traceback__ and error.__traceback__.tb_frame
        if caught_in in frames and frames.index(caught_in) > depth:
            outermost, depth = error, frames.index(caught_in)
        error = error.__context__
    if not isinstance(outermost, Exception):
        return None
    closing = any(frame.f_code.co_name == "destroy_process_group" for frame in frames)
    c10d = recorders.c10d()
    left = closing or bool(c10d and not c10d.is_initialized())
    # To read a frame's variables keeps them alive, which must not happen to a rank that trains on.
    return protocol.Handling(
        traceback=of(outermost), left_its_group=left, counters=counters.of(outermost) if left else []
    )
