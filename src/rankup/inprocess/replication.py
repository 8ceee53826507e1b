"""Whether every rank holds all of the training state, so that any one could save it."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from . import weights

# Every DistributedDataParallel of this process.
wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_SHARDED_OPTIMIZERS = {"ZeroRedundancyOptimizer", "OSS", "DeepSpeedZeroOptimizer", "DistributedFusedAdam"}


def wrapper_of(optimizer: Any) -> Any:
    """The DistributedDataParallel whose parameters it updates, or None."""
    ours = set(map(id, weights.parameters(optimizer)))
    return next((each for each in wrappers if ours and ours <= set(map(id, each.parameters()))), None)


def doubt(optimizer: Any, world_size: int) -> str:
    """Why one rank's state may not be the job's. Empty if it is plain data parallelism."""
    if world_size == 1:
        return "the job has one rank"
    layers = [optimizer]
    while hasattr(layers[-1], "optimizer") and len(layers) < 8:
        layers.append(layers[-1].optimizer)
    names = {kind.__name__ for each in layers for kind in type(each).__mro__}
    parameters, ddp = weights.parameters(optimizer), wrapper_of(optimizer)
    if names & _SHARDED_OPTIMIZERS or any(_is_sharded(each) for each in parameters):
        return "the state is sharded, so no rank has all of it"
    if ddp is None:
        return "the model is not in one DistributedDataParallel, so the state may be sharded"
    if ddp.process_group.size() != world_size or ddp.parameters_to_ignore or _holds_shards(ddp):
        return "DistributedDataParallel does not keep all of the model the same on all ranks"
    groups = (type(None), sys.modules["torch"].distributed.ProcessGroup)
    if any(not isinstance(state, groups) for _, state in getattr(ddp, "_comm_hooks", ())):
        return "a communication hook has state of its own on each rank"
    if buffers(ddp.module) and not ddp.broadcast_buffers:
        return "DistributedDataParallel does not sync the model's buffers"
    if any(_is_updated_in_backward(each) for each in parameters) or names & {"Lomo", "AdaLomo"}:
        return "weights may be updated during the backward pass"
    if hasattr(layers[-1], "train") and hasattr(layers[-1], "eval"):
        return "the optimizer has a train and an eval mode"
    if parameters[0].device.type not in ("cpu", "cuda"):
        return f"rankup cannot rescue from a device of type {parameters[0].device.type}"
    return ""


def buffers(model: Any) -> dict[tuple[str, str], Any]:
    """Those that a checkpoint holds, by the module's name and their own."""
    return {
        (owner, name): buffer
        for owner, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def _is_sharded(parameter: Any) -> bool:
    return hasattr(parameter, "_local_tensor") or hasattr(parameter, "_fsdp_flattened")


def _holds_shards(ddp: Any) -> bool:
    return any(map(_is_sharded, ddp.parameters()))


def _is_updated_in_backward(parameter: Any) -> bool:
    return any(
        getattr(parameter, name, None) for name in ("_post_accumulate_grad_hooks", "_in_backward_optimizers")
    )
