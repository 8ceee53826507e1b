"""What changes in torch.distributed: a rank enlists at init, and takes the job's backend and store."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .rank import this_process

# The backend to use, and (optionally) the only backends that it stands in for, with commas between.
BACKEND_VARIABLE = "RANKUP_BACKEND"
REPLACES_VARIABLE = "RANKUP_BACKEND_REPLACES"
# OLD:NEW, for a script that has the store's port written in it.
MOVED_PORT_VARIABLE = "RANKUP_MOVED_PORT"


def turn_recorder_on(version: Any) -> None:
    """Only the newest releases of torch do so themselves. Those from 2.8 warn of the variable's old name."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    release = tuple(map(int, version.__version__.split(".")[:2]))
    if old not in os.environ and new not in os.environ:
        os.environ[new if release >= (2, 8) else old] = "2000"


def watch_process_groups(c10d: Any) -> None:
    import inspect

    init, new_group = c10d.init_process_group, c10d.new_group

    def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments | None:
        try:
            return inspect.signature(function).bind(*args, **kwargs)
        except TypeError:
            return None

    @functools.wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        call = bind(init, args, kwargs)
        if call is None or call.arguments.get("backend") == "fake":
            return init(*args, **kwargs)
        with contextlib.suppress(KeyError, TypeError, ValueError):
            this_process.enlist(*_identity(call.arguments), joined=True)
        _swap_backend(call.arguments, call.arguments.get("backend") or "nccl")
        return init(*call.args, **call.kwargs)

    @functools.wraps(new_group)
    def swapped_new_group(*args: Any, **kwargs: Any) -> Any:
        call = bind(new_group, args, kwargs)
        if call is None:
            return new_group(*args, **kwargs)
        # A subgroup that names no backend has the default group's.
        _swap_backend(call.arguments, call.arguments.get("backend") or c10d.get_backend())
        return new_group(*call.args, **call.kwargs)

    c10d.init_process_group = init_process_group
    if os.environ.get(BACKEND_VARIABLE):
        c10d.new_group = swapped_new_group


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


def _swap_backend(arguments: dict[str, Any], asked: str) -> None:
    chosen = os.environ.get(BACKEND_VARIABLE)
    names = {part.rpartition(":")[2] for part in str(asked).lower().split(",")}
    replaces = set(filter(None, os.environ.get(REPLACES_VARIABLE, "").split(",")))
    # MPI's ranks come from its own runtime, and have no store to meet at.
    if not chosen or "mpi" in names or (replaces and not names & {*replaces, chosen}):
        return
    if chosen == "rankup":
        # torch does this on import, unless TORCH_DEVICE_BACKEND_AUTOLOAD is off.
        __import__("rankup.backend.autoload", fromlist=["register"]).register()
    arguments["backend"] = chosen
    if chosen != "nccl":
        # Both are NCCL's alone.
        arguments.pop("pg_options", None)
        arguments.pop("device_id", None)
