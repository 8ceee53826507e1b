"""A costly repair is provisional until the ranks have shown their own settings, which may avoid the fault."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import channel, protocol
from .rank import this_process

_LONGEST_WAIT = 24 * 3600
# A forked child has not asked, though its parent has.
_asked_by: set[int] = set()


def reconsider(rank: int, world_size: int, arguments: dict[str, Any]) -> None:
    """Waits for the agent's changes to the environment, once. `arguments` are init_process_group's."""
    seconds = os.environ.get(protocol.PROVISIONAL_REPAIR_VARIABLE)
    if not seconds or os.getpid() in _asked_by:
        return
    _asked_by.add(os.getpid())
    try:
        timeout, message = min(float(seconds), _LONGEST_WAIT), _describe(rank, world_size, arguments)
    except Exception:  # the repair then stays, and the job trains with it
        return
    if not timeout > 0:
        return
    for name, value in channel.call(message, timeout).get("env", {}).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _describe(rank: int, world_size: int, arguments: dict[str, Any]) -> protocol.Reconsider:
    local_rank = os.environ.get("LOCAL_RANK", "")
    return protocol.Reconsider(
        kind="reconsider",
        world=this_process.world,
        rank=rank,
        world_size=world_size,
        local_rank=int(local_rank) if local_rank.isdecimal() else None,
        env={name: value for name, value in os.environ.items() if protocol.is_reconsidered(name)},
        backend=str(arguments.get("backend") or ""),
        gpu=_chosen_gpu(arguments.get("device_id")),
    )


def _chosen_gpu(device: Any) -> int | None:
    if isinstance(device, int):
        return device
    if getattr(device, "type", "") == "cuda" and device.index is not None:
        return int(device.index)
    cuda = sys.modules["torch"].cuda
    # To ask for the current device would initialise CUDA, which would then ignore CUDA_VISIBLE_DEVICES.
    return int(cuda.current_device()) if cuda.is_initialized() else None
