"""The probe: imports torch once, then forks a node's ranks for each trial.

It is run by its path under the job's interpreter, where rankup may not be installed, so it imports nothing
of rankup. It reads requests from standard input and writes events to standard output, a line of JSON each.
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
import json
import os
import platform
import re
import resource
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any

_PR_SET_PDEATHSIG = 1
# Floats in each all-reduce. Each size is tried only if the one before it was quick.
_CPU_SIZES = (1 << 10, 1 << 17, 1 << 20)
_GPU_SIZES = (1 << 10, 1 << 18, 1 << 22, 1 << 24)
_QUICK = 0.25
_REPEATS = 3
# Node 0 ends a trial long before this.
_NEVER = datetime.timedelta(hours=1)


def main() -> None:
    _die_with_parent()
    store_socket = int(sys.argv[1])
    events = os.dup(1)
    os.dup2(2, 1)

    def emit(**event: Any) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")  # short enough to be atomic

    try:
        emit(runtime=_describe_runtime())
    except Exception as error:
        emit(broken=_in_brief(error))
        return

    ranks: dict[int, tuple[int, int]] = {}

    def reap(*_: object) -> None:
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                trial, rank = ranks.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}"
                )
                emit(trial=trial, rank=rank, error=f"the process {how}")

    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        request = json.loads(line)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if request is None:
            for pid in ranks:
                os.kill(pid, signal.SIGKILL)
            while ranks:
                os.waitpid(ranks.popitem()[0], 0)
            emit(stopped=True)
        else:
            for rank in request["ranks"]:
                if (pid := os.fork()) == 0:
                    _be_rank(request, rank, store_socket, emit)
                ranks[pid] = request["trial"], rank
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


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


def _be_rank(request: dict[str, Any], rank: int, store_socket: int, emit: Callable[..., None]) -> None:
    def report(**event: Any) -> None:
        emit(trial=request["trial"], rank=rank, **event)

    try:
        try:
            _prepare_process(request, rank)
            _run_trial(request, rank, store_socket, report)
        except Exception as error:
            traceback.print_exc()
            report(error=_in_brief(error))
            # Its peers would otherwise fail too, and hide who was first.
            _wait_to_be_killed()
    finally:
        os._exit(1)


def _prepare_process(request: dict[str, Any], rank: int) -> None:
    _die_with_parent()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    log = f"{request['logs']}.{rank}"
    output = os.open(log + ".out", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    for name, value in request["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.environ["NCCL_DEBUG_FILE"] = log.replace("%", "%%") + ".nccl"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number, soft in request["limits"]:
        resource.setrlimit(number, (soft, resource.getrlimit(number)[1]))


def _run_trial(request: dict[str, Any], rank: int, store_socket: int, report: Callable[..., None]) -> None:
    import torch
    import torch.distributed as dist
    from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

    place, world = (0, 1) if request["alone"] else (rank, request["world"])
    host, port = request["store"]
    store: Store
    if request["alone"]:
        store = HashStore()
    elif rank == 0:
        serve = functools.partial(
            TCPStore,
            host,
            port,
            is_master=True,
            timeout=_NEVER,
            wait_for_workers=False,
            master_listen_fd=store_socket,
        )
        try:
            store = serve()
        except NotImplementedError:  # in older releases, only the legacy server takes over a socket
            store = serve(use_libuv=False)
    else:
        store = TCPStore(host, port, timeout=_NEVER)

    report(stage="device")
    device = torch.device("cpu")
    if request["first_gpu"] is not None:
        index = request["first_gpu"] + request["ranks"].index(rank)
        if request["backend"] != "nccl":  # only NCCL needs a GPU for each rank
            index %= max(torch.cuda.device_count(), 1)
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()

    report(stage="init")
    dist.init_process_group(
        request["backend"],
        store=PrefixStore(f"trial {request['trial']}", store),
        rank=place,
        world_size=world,
        timeout=_NEVER,
        # This makes NCCL set itself up now, so that a hang there is not taken for one in the all-reduce.
        device_id=device if request["backend"] == "nccl" else None,
    )
    if not request["diagnose"]:
        _reduce_and_check(device, place, world, report)
    report(stage="done")
    _wait_to_be_killed()  # rank 0's store, and every rank's sockets, must outlast the slowest peer


def _reduce_and_check(device: Any, rank: int, world: int, report: Callable[..., None]) -> None:
    import torch
    import torch.distributed as dist

    def timed(values: torch.Tensor) -> float:
        values[0].item()  # waits for the device
        started = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        return time.perf_counter() - started

    report(stage="all-reduce")
    offsets = sum(each % 7 for each in range(world))
    for count in _GPU_SIZES if device.type == "cuda" else _CPU_SIZES:
        # Small whole numbers add up exactly in float32, in any order.
        pattern = (torch.arange(count, dtype=torch.int32, device=device) % 61).float()
        best = float("inf")
        for _ in range(_REPEATS):
            values = pattern + rank % 7
            best = min(best, timed(values))
            if wrong := int((values != pattern * world + offsets).sum()):
                report(wrong=wrong)
                raise RuntimeError(f"{wrong} of {count} values are wrong after an all-reduce")
            report(size=count * 4, seconds=best)
        slowest = torch.tensor([best], device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        if slowest.item() > _QUICK:
            break


def _in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:500]


def _wait_to_be_killed() -> None:
    while True:
        signal.pause()


def _die_with_parent() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    main()
    os._exit(0)  # unloading torch takes longer than a trial
