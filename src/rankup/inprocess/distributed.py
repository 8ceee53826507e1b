"""What changes in torch.distributed: a rank registers at init, and finds a store that has moved."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .hooks import before_call
from .rank import this_process

# OLD:NEW, for a script that has the store's port written in it.
MOVED_PORT_VARIABLE = "RANKUP_MOVED_PORT"


def release(version: Any) -> tuple[int, ...]:
    """`version` is the module torch.version."""
    return tuple(map(int, version.__version__.split(".")[:2]))


def turn_recorder_on(version: Any) -> None:
    """Only the newest releases of torch do so themselves. Those from 2.8 warn of the variable's old name."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old not in os.environ and new not in os.environ:
        os.environ[new if release(version) >= (2, 8) else old] = "2000"


def watch_process_groups(c10d: Any) -> None:
    def register(arguments: dict[str, Any]) -> None:
        if arguments.get("backend") != "fake":
            with contextlib.suppress(KeyError, TypeError, ValueError):
                this_process.register(*_identity(arguments), joined=True)

    c10d.init_process_group = before_call(c10d.init_process_group, register, needs=("rank", "world_size"))


def follow_moved_store(rendezvous: Any) -> None:
    old, _, new = os.environ.get(MOVED_PORT_VARIABLE, "").partition(":")
    if not new:
        return
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        return create(hostname, int(new) if port == int(old) else port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def _identity(arguments: dict[str, Any]) -> tuple[int, int]:
    """The rank and world size, from where torch will take them."""
    from urllib.parse import parse_qsl, urlparse

    query = dict(parse_qsl(urlparse(arguments.get("init_method") or "").query))

    def read(name: str) -> int:
        given = int(arguments.get(name, -1))
        return given if given >= 0 else int(query.get(name) or os.environ[name.upper()])

    return read("rank"), read("world_size")
