"""One object for all the groups of a process, which lives while any of them uses it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar


class _Service(Protocol):
    def stop(self) -> None: ...

    def close_sockets(self) -> None: ...


_Kind = TypeVar("_Kind", bound=_Service)


class Shared(Generic[_Kind]):
    def __init__(self) -> None:
        self._service: _Kind | None = None
        self._users = 0
        self._lock = threading.RLock()  # The garbage collector may close a group under it.
        self._inherited: list[_Kind] = []
        os.register_at_fork(after_in_child=self._disown)

    def acquire(self, start: Callable[[], _Kind]) -> _Kind:
        with self._lock:
            self._service = self._service or start()
            self._users += 1
            return self._service

    def release(self, service: _Kind) -> None:
        with self._lock:
            if service is not self._service:
                return
            self._users -= 1
            if self._users:
                return
            self._service = None
        service.stop()

    def _disown(self) -> None:
        """A forked child's copies of the sockets would hide the parent's death from its peers."""
        if self._service:
            self._service.close_sockets()
            # Its finalizers would act on what the parent still uses, such as an epoll set.
            self._inherited.append(self._service)
        self._service, self._users, self._lock = None, 0, threading.RLock()
