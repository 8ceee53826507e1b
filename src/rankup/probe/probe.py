"""The probe: imports torch once, then forks a node's ranks for each task.

It is run by its path under the job's interpreter, where rankup may not be installed, so it imports nothing
of rankup. It reads tasks from standard input and writes events to standard output, a line of JSON each.
It never touches CUDA itself: a child could not use it afterwards.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this directory, whose modules must not stand in for others

import contextlib
import ctypes
import datetime
import functools
import gc
import importlib.util
import json
import os
import platform
import re
import resource
import select
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

_PR_SET_PDEATHSIG = 1
# The runner's caller ends a task long before this.
_NEVER, _REAP_EVERY = 3600.0, 0.02


class ProbeRank:
    """What a task's program is given. `task` is a `ProbeTask` as JSON data."""

    def __init__(
        self, task: dict[str, Any], rank: int, store_socket: int, emit: Callable[..., None], orders: int
    ) -> None:
        self.task, self.rank, self.argument = task, rank, task["argument"]
        self._store_socket, self._emit, self._orders = store_socket, emit, orders

    def report(self, **event: Any) -> None:
        """Tell the runner of a new `stage`, one more `result`, an `answer` or an `error`."""
        # The rank ends by SIGKILL, and NCCL prints through C's buffers.
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        self._emit(task=self.task["number"], rank=self.rank, **event)

    def orders(self) -> Iterator[Any]:
        with open(self._orders, "rb") as lines:
            yield from map(json.loads, lines)

    def has_an_order(self) -> bool:
        """The next comes only once the last is answered, so none waits in a buffer."""
        waiting = select.poll()
        waiting.register(self._orders, select.POLLIN)
        return bool(waiting.poll(0))

    def init_process_group(self, timeout: float = _NEVER) -> torch.device:
        """Join the task's other ranks. Returns the device for this rank's tensors."""
        import torch.distributed as dist
        from torch._C._distributed_c10d import PrefixStore

        task, limit = self.task, datetime.timedelta(seconds=timeout)
        # Rank 0's store must outlast its process group, for the sake of the slowest peer.
        self._store = self._open_store(limit)
        world = [self.rank] if task["alone"] else task["world"] or range(task["world_size"])
        self.report(stage="device")
        device = self._open_device()
        self.report(stage="init")
        dist.init_process_group(
            task["backend"],
            store=PrefixStore(f"task {task['number']} from {world[0]}", self._store),
            rank=world.index(self.rank),
            world_size=len(world),
            timeout=limit,
            # This makes NCCL set itself up now, so that a hang there is not taken for one in a collective.
            device_id=device if task["backend"] == "nccl" and device.type == "cuda" else None,
        )
        return device

    def _open_store(self, timeout: datetime.timedelta) -> Any:
        from torch._C._distributed_c10d import HashStore, TCPStore

        if self.task["alone"]:
            return HashStore()
        if self.rank == 0 and not self.task["separate_store"]:
            return _serve_store(self.task, self._store_socket, timeout)
        host, port = self.task["store"]
        return TCPStore(host, port, timeout=timeout)

    def _open_device(self) -> torch.device:
        import torch

        if self.task["first_gpu"] is None:
            return torch.device("cpu")
        index = self.task["first_gpu"] + self.task["ranks"].index(self.rank)
        # Only NCCL needs a GPU for each rank, and a script may show each rank its own alone.
        if self.task["backend"] != "nccl" or self.task["rank_env"]:
            index %= max(torch.cuda.device_count(), 1)
        device = torch.device("cuda", self.task["gpus"].get(str(self.rank), index))
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
        return device


def _serve_store(task: dict[str, Any], store_socket: int, timeout: datetime.timedelta) -> Any:
    from torch._C._distributed_c10d import TCPStore

    host, port = task["store"]
    serve = functools.partial(
        TCPStore,
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=store_socket,
    )
    try:
        return serve()
    except NotImplementedError:  # in older releases, only the legacy server takes over a socket
        return serve(use_libuv=False)


def main() -> None:
    _die_with_parent()
    store_socket, directory = int(sys.argv[1]), sys.argv[2]
    events = os.dup(1)
    os.dup2(2, 1)

    def emit(**event: Any) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")  # short enough to be atomic

    # If the caller ignores it, no child could be waited for.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        emit(bundled_nccl=_bundled_nccl())
        gc.disable()  # it would take a third of the import's time, and later copy each rank's pages
        emit(runtime=_describe_runtime())
        gc.freeze()
        gc.enable()
    except Exception as error:
        emit(broken=_in_brief(error))
        return

    # The task and rank of each child. A store belongs to no task: if it dies, the ranks will say so.
    ranks: dict[int, tuple[int | None, int]] = {}

    # By rank, the two ends of the pipe for its orders.
    pipes: dict[int, tuple[int, int]] = {}

    def reap() -> None:
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                number, rank = ranks.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}"
                )
                emit(task=number, rank=rank, error=f"the process {how}", signal=max(-code, 0))

    for line in _lines(meanwhile=reap):
        task = json.loads(line)
        if task is None:
            for pid in ranks:
                os.kill(pid, signal.SIGKILL)
            while ranks:
                os.waitpid(ranks.popitem()[0], 0)
            while pipes:
                for end in pipes.popitem()[1]:
                    os.close(end)
            emit(stopped=True)
        elif "orders" in task:
            for rank, order in task["orders"].items():
                os.write(pipes[int(rank)][1], json.dumps(order).encode() + b"\n")
        else:
            if task["separate_store"]:
                if (pid := os.fork()) == 0:
                    _be_store(task, store_socket)
                ranks[pid] = None, 0
            for rank in task["ranks"]:
                if task["takes_orders"]:
                    pipes[rank] = os.pipe()
                if (pid := os.fork()) == 0:
                    log = f"{directory}/{task['number']}.{rank}"
                    _be_rank(ProbeRank(task, rank, store_socket, emit, pipes[rank][0] if pipes else -1), log)
                ranks[pid] = task["number"], rank


def _lines(meanwhile: Callable[[], None]) -> Iterator[bytes]:
    """Of standard input. A handler for SIGCHLD could run at any line: torch's threads block no signal."""
    unread = b""
    while True:
        meanwhile()
        if select.select([0], [], [], _REAP_EVERY)[0]:
            if not (more := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + more).split(b"\n")
            yield from lines


def _describe_runtime() -> dict[str, Any]:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError("this build of torch has no torch.distributed")
    runtime: dict[str, Any] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        "other_accelerator": bool(torch.version.hip or getattr(torch.version, "xpu", None)),
    }
    # On ROCm, torch's NCCL is RCCL.
    if (torch.version.cuda or torch.version.hip) and dist.is_nccl_available():
        built_for = ".".join(map(str, torch.cuda.nccl.version()[:3]))  # type: ignore[no-untyped-call]
        runtime.update(built_for_nccl=built_for, nccl={"path": loaded_nccl(), "version": built_for})
    return runtime


def _bundled_nccl() -> str:
    """The libnccl that was installed with torch. It is known even if another keeps torch from loading."""
    torch = importlib.util.find_spec("torch")
    packages = os.path.dirname(os.path.dirname(torch.origin)) if torch and torch.origin else "/"
    path = os.path.join(packages, "nvidia/nccl/lib/libnccl.so.2")
    return os.path.realpath(path) if os.path.exists(path) else ""


def loaded_nccl() -> str:
    """The file that NCCL calls go to, or empty if it is linked statically.

    Several can be loaded at once: LD_PRELOAD wins over the one that torch opens by its path.
    """
    for name in (None, "libnccl.so.2", "librccl.so.1"):
        with contextlib.suppress(OSError, AttributeError), open("/proc/self/maps") as maps:
            function = ctypes.CDLL(name, os.RTLD_NOLOAD).ncclGetVersion
            address = ctypes.cast(function, ctypes.c_void_p).value or 0
            for start, end, path in re.findall(r"(\w+)-(\w+) [^/\n]*(/.*lib[nr]ccl.*)", maps.read()):
                if int(start, 16) <= address < int(end, 16):
                    return str(path)
    return ""


def _be_store(task: dict[str, Any], store_socket: int) -> None:
    try:
        _die_with_parent()
        _store = _serve_store(task, store_socket, datetime.timedelta(seconds=_NEVER))
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _be_rank(rank: ProbeRank, log: str) -> None:
    try:
        try:
            _prepare_process(rank.task, rank.rank, log)
            _run_program(rank)
            rank.report(stage="done")
        except Exception as error:
            traceback.print_exc()
            rank.report(error=_in_brief(error))
        # If it left, its peers would fail too, and hide who was first.
        while True:
            signal.pause()
    finally:
        os._exit(1)


def _prepare_process(task: dict[str, Any], rank: int, log: str) -> None:
    _die_with_parent()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    output = os.open(log + ".out", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    for name, value in (task["rank_env"].get(str(rank), {}) | task["env"]).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if task["capture_nccl_log"]:
        os.environ["NCCL_DEBUG_FILE"] = log.replace("%", "%%") + ".nccl"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number, soft in task["limits"]:
        resource.setrlimit(number, (soft, resource.getrlimit(number)[1]))


def _run_program(rank: ProbeRank) -> None:
    spec = importlib.util.spec_from_file_location("rankup_probe_program", rank.task["program"])
    assert spec
    assert spec.loader
    program = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(program)
    program.run(rank)


def _in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]


def _die_with_parent() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main()
    os._exit(0)  # unloading torch takes longer than a task
