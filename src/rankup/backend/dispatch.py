"""Shows a Python process group's calls to dispatch modes, such as `CommDebugMode` and `FakeTensorMode`.

Torch calls such a group directly, past the dispatcher. So while a mode is active, the call is made on a
group with no backend instead, and a mode of ours, below the user's, stands in for the missing kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _len_torch_dispatch_stack as active_modes
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from rankup.backend.work import Handle


class _Kernel(TorchDispatchMode):
    def __init__(self, issue: Callable[[], Handle]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._issue = issue
        self.work: Handle | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "c10d":
            return func(*args, **(kwargs or {}))
        self.work = self._issue()
        # Each of these operators returns a handle, some after their first argument.
        handle = self.work.boxed()
        return handle if len(func._schema.returns) == 1 else (args[0], handle)


def show_to_modes(dispatch: Callable[[], Handle], issue: Callable[[], Handle]) -> Handle:
    """`dispatch` makes the call on a group with no backend, and `issue` makes it for real."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
        return dispatch()
    kernel = _Kernel(issue)
    modes = _pop_all()
    _push_all([kernel, *modes])
    try:
        answer = dispatch()
    finally:
        _pop_all()
        _push_all(modes)
    # A mode may have answered by itself.
    return kernel.work or answer


def _pop_all() -> list[TorchDispatchMode]:
    """The lowest first."""
    return [_pop_mode() for _ in range(active_modes())][::-1]


def _push_all(modes: list[TorchDispatchMode]) -> None:
    for mode in modes:
        _push_mode(mode)
