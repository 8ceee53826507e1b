"""Acting on a module when the job imports it, without importing it ourselves, and before a call."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}
_being_found: set[str] = set()


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _waiting or name in _being_found:
            return None
        _being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _being_found.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            action(module)


_finder = _Finder()


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """`action` must not raise, or the job's import would."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def before_call(function: Any, action: Callable[[dict[str, Any]], None], needs: Sequence[str]) -> Any:
    """`function`, with `action` run first on its arguments by name, which it may change.

    Raises TypeError unless `function` has the parameters in `needs`.
    """
    import inspect

    signature = inspect.signature(function)
    signature.bind_partial(**dict.fromkeys(needs))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            call = None  # the function says better what is wrong
        if call is None:
            return function(*args, **kwargs)
        action(call.arguments)
        return function(*call.args, **call.kwargs)

    return wrapper
