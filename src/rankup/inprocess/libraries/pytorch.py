"""torch: a rank registers at init, gets another backend, finds a store that has moved, and can be read."""

from __future__ import annotations

import _thread
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from .. import (
    preemption,
    provisional,
    recorders,
    replication,
    serving,
    swap,
    tracebacks,
    training,
    workers,
    worlds,
)
from ..hooks import before_call
from ..loops import loop
from ..protocol import MOVED_PORT_VARIABLE, PROVISIONAL_REPAIR_VARIABLE
from ..rank import this_process
from ..rescue import rescuer
from . import ray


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
        if identity:
            ray.meet_satellite()
            if this_process.join(*identity, worlds.name(arguments, sys._getframe())):
                provisional.reconsider(*identity, arguments)

    c10d.init_process_group = before_call(c10d.init_process_group, register, needs=("rank", "world_size"))
    destroy = c10d.destroy_process_group
    c10d.destroy_process_group = before_call(destroy, lambda _: tracebacks.note_closing(), needs=())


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
        if training.is_on("jit"):
            preemption.outlive_in_worker()

    worker.ManagerWatchdog.__init__ = begin_and_listen


def watch_optimizers(module: Any) -> None:
    torch, current, create = sys.modules["torch"], training.current, module.Optimizer.__init__

    def is_followed() -> bool:
        # In a compiled step, a counter would have it compiled again and again.
        return not (torch.compiler.is_compiling() or current.is_led) and training.is_watched()

    def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_followed():
            has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
            with contextlib.suppress(Exception):  # It costs the count, and not the job.
                current.before_step(optimizer, has_closure)
            loop.before_update(optimizer, has_closure)

    def after_step(optimizer: Any, *_: object) -> None:
        if is_followed():
            current.after_step(optimizer)

    @functools.wraps(create)
    def create_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        serving.trains = True
        if is_on:
            current.note_optimizer(self)

    if is_on := training.is_on():
        module.register_optimizer_step_pre_hook(before_step)
        module.register_optimizer_step_post_hook(after_step)
    module.Optimizer.__init__ = create_and_note


def watch_save(serialization: Any) -> None:
    if not training.is_on():
        return
    save, current = serialization.save, training.current

    @functools.wraps(save)
    def watched(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        path = os.fspath(f) if isinstance(f, os.PathLike) else getattr(f, "name", f)
        if rescuer.is_this_thread and isinstance(f, (str, os.PathLike)):
            # A second fault must not tear the file that the script writes over.
            save(obj, temporary := f"{os.path.realpath(path)}.rescue", *args, **kwargs)
            return os.replace(temporary, os.path.realpath(path))
        if current.is_saving or not isinstance(path, str) or not current.is_checkpoint(obj):
            return save(obj, f, *args, **kwargs)
        with current.saving(path):
            return save(obj, f, *args, **kwargs)

    serialization.save = watched


def watch_distributed_save(saver: Any) -> None:
    """`async_save` calls it too, in a thread."""
    if not training.is_on():
        return
    save = saver.save

    @functools.wraps(save)
    def watched(*args: Any, **kwargs: Any) -> Any:
        path = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
        if not isinstance(path, (str, os.PathLike)):
            return save(*args, **kwargs)
        is_ours_to_move = training.is_on("recover") and "://" not in str(path)
        with training.current.saving(os.fspath(path), announce=is_ours_to_move):
            return save(*args, **kwargs)

    saver.save = watched


def note_replicas(distributed: Any) -> None:
    create = distributed.DistributedDataParallel.__init__

    @functools.wraps(create)
    def create_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        serving.trains = True
        if training.is_on("jit"):
            replication.wrappers.add(self)

    distributed.DistributedDataParallel.__init__ = create_and_note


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
