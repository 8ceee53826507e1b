"""How far a script had got when it raised, to tell a failure that always recurs from bad luck."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

_COUNTER = re.compile(r"(?:^|_)(?:steps?|iters?|iterations?|epochs?|updates|batch_idx)(?:_|$)")
_MOST = 64


def of(error: BaseException) -> list[tuple[str, int]]:
    """The loop variables of its frames, and whatever is named like a step. It runs none of the job's code."""
    import traceback

    found: dict[str, int] = {}
    try:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if "/torch/" not in frame.f_code.co_filename:
                found.update((f"{frame.f_code.co_name}.{name}", value) for name, value in _in_frame(frame))
    except Exception:
        return []
    return list(found.items())[:_MOST]


def _in_frame(frame: FrameType) -> Iterator[tuple[str, int]]:
    variables, loops = dict(frame.f_locals), _loop_variables(frame)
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


def _loop_variables(frame: FrameType) -> set[str]:
    import dis

    names: set[str] = set()
    in_header = False
    for instruction in dis.get_instructions(frame.f_code):
        if in_header and instruction.opname.startswith("STORE_"):
            # Python 3.13 joins two instructions, and their names.
            names.update(
                instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            )
        elif instruction.opname not in ("UNPACK_SEQUENCE", "EXTENDED_ARG"):
            in_header = instruction.opname == "FOR_ITER"
    return names
