"""Keeps `torch.compile` out of the backend.

Under a compiled function, Dynamo takes every Python frame for part of the model, even one that torch's C++
side has called.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)
_frames: Any = torch._C._dynamo.eval_frame


def never_compiled(cls: _Class) -> _Class:
    """Dynamo skips the class's methods, and all that they call."""
    for name, method in list(vars(cls).items()):
        if not isinstance(method, FunctionType):
            continue
        if hasattr(_frames, "set_code_exec_strategy"):
            # `torch.compiler.disable` would import Dynamo, which takes seconds, and slow every call.
            skip = _frames._FrameAction.SKIP
            _frames.set_code_exec_strategy(method.__code__, _frames._FrameExecStrategy(skip, skip))
        elif not name.startswith("_"):
            setattr(cls, name, torch._disable_dynamo(method))  # type: ignore[attr-defined]
    return cls
