"""How far a script has got: its loop variables, and whatever is named like a step.

They tell a failure that always recurs from bad luck, and a loop around one long call from a hang.
Reading them runs none of the job's code.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

_COUNTER = re.compile(r"(?:^|_)(?:steps?|iters?|iterations?|epochs?|updates|batch_idx)(?:_|$)")
_MOST = 64


def of(error: BaseException) -> list[tuple[str, int]]:
    import traceback

    return _in_frames(frame for frame, _ in traceback.walk_tb(error.__traceback__))


def of_running(frames: Iterable[FrameType]) -> list[tuple[str, int]]:
    """Before Python 3.13, only those outside functions.

    To read a running function's variables would leave a copy of them in its frame, which keeps tensors alive.
    """
    return _in_frames(
        each for each in frames if sys.version_info >= (3, 13) or each.f_code.co_name == "<module>"
    )


def _in_frames(frames: Iterable[FrameType]) -> list[tuple[str, int]]:
    found: dict[str, int] = {}
    try:
        for frame in frames:
            if "/torch/" not in frame.f_code.co_filename:
                found.update((f"{frame.f_code.co_name}.{name}", value) for name, value in _in_frame(frame))
    except Exception:
        return []
    return list(found.items())[:_MOST]


def _in_frame(frame: FrameType) -> Iterator[tuple[str, int]]:
    variables, loops = dict(frame.f_locals), _loop_variables(frame.f_code)
    # As in Transformers' `self.state.global_step`.
    owner = _attributes(variables.get("self"))
    for name, value in {**_attributes(owner.get("state")), **owner, **variables}.items():
        if type(value) is int and abs(value) < 2**63 and (name in loops or _COUNTER.search(name)):
            yield name, value


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


@functools.lru_cache(maxsize=128)
def _loop_variables(code: CodeType) -> set[str]:
    import dis

    names: set[str] = set()
    in_header = False
    for instruction in dis.get_instructions(code):
        if in_header and instruction.opname.startswith("STORE_"):
            # Python 3.13 joins two instructions, and their names.
            names.update(
                instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            )
        elif instruction.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            in_header = instruction.opname == "FOR_ITER"
    return names
