"""torch: a rank registers at init, gets another backend, finds a store that has moved, and can be read."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from .. import provisional, recorders, swap, workers
from ..hooks import before_call
from ..protocol import MOVED_PORT_VARIABLE, PROVISIONAL_REPAIR_VARIABLE
from ..rank import this_process


def turn_recorder_on(version: Any) -> None:
    """Only the newest releases of torch do so themselves. Those from 2.8 warn of the variable's old name."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old not in os.environ and new not in os.environ:
        os.environ[new if swap.release(version) >= (2, 8) else old] = "2000"


def import_nothing_for_dumps(torch: Any) -> None:
    """To name frames, torch asks for `torch._inductor`: 800 modules, imported behind the job's back.

    The change lasts only as long as a dump: behind a wrapper, warnings that torch filters would show.
    """
    if not (original := vars(torch).get("__getattr__")):
        return
    dumping: set[int] = set()

    def unless_dumping(name: str) -> object:
        if _thread.get_ident() in dumping:
            raise AttributeError(name)
        return original(name)

    @contextlib.contextmanager
    def without_lazy_imports() -> Iterator[None]:
        dumping.add(_thread.get_ident())
        torch.__getattr__ = unless_dumping
        try:
            yield
        finally:
            dumping.discard(_thread.get_ident())
            if not dumping:
                torch.__getattr__ = original

    recorders.around_dumps = without_lazy_imports


def watch_process_groups(c10d: Any) -> None:
    def register(arguments: dict[str, Any]) -> None:
        identity = None if arguments.get("backend") == "fake" else _identity(arguments)
        if identity and this_process.join(*identity):
            provisional.reconsider(*identity, arguments)

    c10d.init_process_group = before_call(c10d.init_process_group, register, needs=("rank", "world_size"))


def notice_longer_timeouts(c10d: Any) -> None:
    """The compiler does this on a rank whose cache has a hit, since the others may still be compiling."""

    def notice(arguments: dict[str, Any]) -> None:
        recorders.added_to_timeouts += arguments["timeout"].total_seconds()

    extend = c10d._add_ephemeral_timeout_for_all_pgs
    c10d._add_ephemeral_timeout_for_all_pgs = before_call(extend, notice, needs=("timeout",))


def swap_backends(c10d: Any) -> None:
    if not (os.environ.get(swap.BACKEND_VARIABLE) or os.environ.get(PROVISIONAL_REPAIR_VARIABLE)):
        return
    default_group = functools.partial(swap.in_default_group, c10d)
    subgroup = functools.partial(swap.in_subgroup, c10d)
    # All or none: groups that disagree on their backend would hang.
    swapped = {
        "init_process_group": before_call(c10d.init_process_group, default_group, needs=("backend",)),
        "new_group": before_call(c10d.new_group, subgroup, needs=("backend",)),
    }
    if hasattr(c10d, "split_group"):
        swapped["split_group"] = swap.split_anyway(c10d, c10d.split_group)
    setattr(swapped["init_process_group"], swap.MARK, True)
    vars(c10d).update(swapped)


def follow_moved_store(rendezvous: Any) -> None:
    old, _, new = os.environ.get(MOVED_PORT_VARIABLE, "").partition(":")
    if not new:
        return
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        return create(hostname, int(new) if port == int(old) else port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def answer_in_workers(worker: Any) -> None:
    """Each DataLoader worker makes one of these as it starts. Its loop is pickled by name, so it stays."""
    begin = worker.ManagerWatchdog.__init__

    @functools.wraps(begin)
    def begin_and_listen(self: Any) -> None:
        begin(self)
        workers.listen()

    worker.ManagerWatchdog.__init__ = begin_and_listen


def _identity(arguments: dict[str, Any]) -> tuple[int, int] | None:
    """The rank and world size, from where torch will take them. None where torch will refuse the call."""
    from urllib.parse import parse_qsl, urlparse

    def read(name: str) -> int:
        given = int(arguments.get(name, -1))
        query = dict(parse_qsl(urlparse(arguments.get("init_method") or "").query))
        return given if given >= 0 else int(query.get(name) or os.environ[name.upper()])

    try:
        return read("rank"), read("world_size")
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
