"""The futures of operations, and the place of their callbacks in a group's order.

Torch's futures are C++ objects that tell nobody when a callback is added. So `patches` puts the three
functions at the end of this file in place of their methods. They leave every other future as it is.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch.futures import Future

from rankup.backend import cuda

_Native: Any = torch._C.Future
_then, _add_done_callback, _wait = _Native.then, _Native.add_done_callback, _Native.wait


class CallOrder(Protocol):
    """What a future needs of its group's scheduler."""

    def add_callback(self, is_due: Callable[[], bool], run: Callable[[], None]) -> None: ...

    def advance(self, has_ended: Callable[[], bool]) -> None: ...


class _Owner(NamedTuple):
    scheduler: CallOrder
    gpus: list[torch.device]


_owners: weakref.WeakKeyDictionary[Future[Any], _Owner] = weakref.WeakKeyDictionary()


def make(
    result: Callable[[], list[torch.Tensor]], gpus: list[torch.device], scheduler: CallOrder | None
) -> tuple[Future[list[torch.Tensor]], Callable[[], None]]:
    """A future of `result()`, and the function that completes it."""
    promise, complete = _promise(gpus)
    # Only a callback that raises gives a future an error that C++, and so DDP, can see.
    future = _then(promise, lambda _: result())
    if scheduler is not None:
        _owners[future] = _Owner(scheduler, gpus)
    return future, complete


def _promise(gpus: list[torch.device]) -> tuple[Future[None], Callable[[], None]]:
    promise: Future[None] = Future(devices=[*gpus])

    def complete() -> None:
        # Torch runs the callbacks on the device that is current now.
        with cuda.current(gpus[0]) if gpus else contextlib.nullcontext():
            promise.set_result(None)

    return promise, complete


def _add(add: Callable[..., Any], source: Future[Any], callback: Callable[[Future[Any]], Any]) -> Any:
    owner = _owners.get(source)
    if owner is None or source.done():
        return add(source, callback)

    def run(_: object) -> Any:
        with contextlib.suppress(Exception):  # The callback will see the error.
            _wait(source)  # It has ended, but its GPU work may not have.
        return callback(source)

    promise, complete = _promise(owner.gpus)
    if (result := add(promise, run)) is not None:
        _owners[result] = owner
    owner.scheduler.add_callback(source.done, complete)
    return result


def then(future: Future[Any], callback: Callable[[Future[Any]], Any]) -> Any:
    return _add(_then, future, callback)


def add_done_callback(future: Future[Any], callback: Callable[[Future[Any]], Any]) -> None:
    _add(_add_done_callback, future, callback)


def wait(future: Future[Any]) -> Any:
    if owner := _owners.get(future):
        owner.scheduler.advance(future.done)
    return _wait(future)
