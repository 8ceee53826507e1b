"""What the backend changes in torch, once a process makes a group of ours. Other groups behave as before."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from rankup.backend import futures
from rankup.backend.collectives import NAME, Collectives
from rankup.backend.torch_versions import has_python_backends, release
from rankup.backend.work import Handle


@functools.cache
def apply() -> None:
    for method in (futures.then, futures.add_done_callback, futures.wait):
        setattr(torch._C.Future, method.__name__, method)
    _wrap(DistributedDataParallel, "_register_builtin_comm_hook", _use_python_hook)
    if not has_python_backends(torch.__version__):
        _wrap(c10d, "monitored_barrier", _allow_monitored_barrier)
        dist.monitored_barrier = c10d.monitored_barrier
        return
    # Torch hands the caller a C++ wrapper of our handle. That makes a future of its own, which `futures`
    # would not know, and before 2.16 it passes on nothing else but `wait`: it never reads as completed.
    _wrap(dist.Work, "get_future", _ask_our_handle)
    if release(torch.__version__) < (2, 16):
        for name in ("is_completed", "result", "source_rank", "_source_rank", "synchronize"):
            _wrap(dist.Work, name, _ask_our_handle)
        _wrap(dist.ProcessGroup, "split_group", _leave_outsiders_out)
    for name in ("name", "_get_backend_name"):
        _wrap(dist.ProcessGroup, name, _name_our_group)
    _wrap(DistributedDataParallel, "_get_ddp_logging_data", _log_our_name)
    # From 2.15 torch would record every call a second time.
    vars(c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _ask_our_handle(method: Callable[..., Any], handle: dist.Work) -> Any:
    work = Handle.behind(handle)
    return method(handle) if work is None else getattr(work, method.__name__)()


def _our_devices(group: Any) -> list[torch.device]:
    return [each for each in group._device_types if isinstance(group._get_backend(each), Collectives)]


def _name_our_group(name: Callable[..., str], group: Any) -> str:
    """Torch has one name for the groups of all plug-ins."""
    answer = name(group)
    return NAME if answer == "custom" and _our_devices(group) else answer


def _log_our_name(get_data: Callable[..., dict[str, Any]], model: Any) -> dict[str, Any]:
    data = get_data(model)
    if data.get("backend_name") == "custom":
        data["backend_name"] = model.process_group.name()
    return data


def _leave_outsiders_out(
    split: Callable[..., Any], group: Any, ranks: list[int], *args: Any, **kwargs: Any
) -> Any:
    """These releases crash when a Python backend answers that this rank is not in the new group."""
    ours = _our_devices(group)
    if ours and group.rank() not in ranks:
        # NCCL alone needs the outsiders to take part.
        gpus = [each for each in group._device_types if each.type != "cpu" and each not in ours]
        return split(group, ranks, *args, **{**kwargs, "device_types": gpus}) if gpus else None
    return split(group, ranks, *args, **kwargs)


def _use_python_hook(register: Callable[..., None], model: Any, comm_hook_type: Any) -> None:
    """The C++ hook asserts on the value of a future that was made in Python."""
    is_ours = torch.device(model.device_type) in _our_devices(model.process_group)
    if is_ours and comm_hook_type == BuiltinCommHookType.FP16_COMPRESS:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model.register_comm_hook(model.process_group, fp16_compress_hook)
    else:
        register(model, comm_hook_type)


def _allow_monitored_barrier(
    barrier: Callable[..., None], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    """These releases refuse every backend but Gloo by its name."""
    chosen: Any = group or dist.group.WORLD
    if not isinstance(chosen, Collectives):
        return barrier(group, timeout, wait_all_ranks)
    return chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)
