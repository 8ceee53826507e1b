"""Exceptions as text: one that has ended a process, and one that is still on its way up."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from . import counters, protocol, recorders, stacks
from .threads import current_exception

_LIMIT = 12_000
_LONGEST_CHAIN = 32
_HERE = os.path.dirname(__file__)
# The exceptions that were being handled when a process group was last destroyed.
_closed_for: list[object] = []


def of(error: BaseException) -> str:
    """As Python would print it without rankup."""
    import traceback

    parts = traceback.format_exception(type(error), error, error.__traceback__)
    text = "".join(part for part in parts if not part.startswith(f'  File "{_HERE}'))
    if len(text) > _LIMIT:
        text = f"{text[: _LIMIT // 2]}\n  [...]\n{text[-_LIMIT // 2 :]}"
    return text


def note_closing() -> None:
    """This thread is about to destroy a process group."""
    _closed_for[:] = map(_identity, _chain(sys.exc_info()[1]))


def being_handled(thread: int) -> protocol.Handling | None:
    """The exception for which a thread is in a `finally`, `except` or `__exit__`."""
    current = current_exception(thread)
    frames = list(stacks.walk(thread)) if current is not None else []
    # The clean-up may be handling exceptions of its own, further in.
    outermost, depth = None, -1
    for error in _chain(current):
        caught_in = error.__traceback__ and error.__traceback__.tb_frame
        if caught_in in frames and frames.index(caught_in) > depth:
            outermost, depth = error, frames.index(caught_in)
    if not isinstance(outermost, Exception):
        return None
    closing = any(frame.f_code.co_name == "destroy_process_group" for frame in frames)
    c10d = recorders.c10d()
    # A healthy rank catches exceptions too, before it has its group and after it has closed that.
    left = _identity(outermost) in _closed_for and (closing or bool(c10d and not c10d.is_initialized()))
    # To read a frame's variables keeps them alive, which must not happen to a rank that trains on.
    return protocol.Handling(
        traceback=of(outermost), left_its_group=left, counters=counters.of(outermost) if left else []
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = error.__context__


def _identity(error: BaseException) -> object:
    """A reference would keep its frames' tensors alive, and an id alone is soon used again."""
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    return id(error), type(error), origin and (origin.tb_frame.f_code, origin.tb_lasti)
