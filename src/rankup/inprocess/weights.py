"""Reads an optimizer: a sample of its weights by which to know them again, and its own count of steps."""

from __future__ import annotations

import itertools
import sys
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from . import protocol

_TENSORS, _VALUES = 8, 16
_DEEPEST, _MOST_ITEMS = 4, 100_000


def parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]


def chosen(optimizer: Any) -> list[Any]:
    """A few parameters, from all over the model."""
    found = [each for each in parameters(optimizer) if _local(each).numel()]
    return found[:: max(1, len(found) // _TENSORS)][:_TENSORS]


def sample(tensors: Sequence[Any]) -> Any:
    """A few values of each, as one tensor. This does not wait for the GPU."""
    flat = [_local(each.detach()).reshape(-1) for each in tensors]
    parts = [each[:: max(1, len(each) // _VALUES)][:_VALUES].float().to(flat[0].device) for each in flat]
    return sys.modules["torch"].cat(parts).nan_to_num()


def fingerprint(optimizer: Any) -> protocol.Fingerprint | None:
    """This waits for the GPU. None if the parameters are of a kind that cannot be read."""
    try:
        tensors = chosen(optimizer)
        shapes = repr([tuple(_local(each).shape) for each in tensors])
        return protocol.Fingerprint(shapes=zlib.crc32(shapes.encode()), values=sample(tensors).tolist())
    except Exception:
        return None


def has_gradients(optimizer: Any) -> bool:
    """torch.distributed.checkpoint and DeepSpeed take a step on zeros, to make the state before they load."""
    gradients = (each.grad for each in parameters(optimizer) if each.grad is not None)
    return any(each.is_sparse or bool(_local(each).any()) for each in gradients)


def steps_taken(optimizer: Any) -> int | None:
    """By its state: 0 if it has none, and None if that holds no count."""
    states = [each for each in getattr(optimizer, "state", {}).values() if isinstance(each, dict)]
    counts = [each["step"] for each in states[:_TENSORS] if "step" in each]
    counts += [group["step"] for group in optimizer.param_groups if "step" in group]
    if counts:
        return max(int(_local(each)) for each in counts)
    return None if any(value is not None for each in states for value in each.values()) else 0


def are_in(saved: Any, optimizer: Any) -> bool:
    """Whether what a script saves is a checkpoint, and not samples or metrics."""
    shapes = {tuple(each.shape) for each in chosen(optimizer)}
    found = set()
    for each in itertools.islice(_contents(saved, _DEEPEST), _MOST_ITEMS):
        if isinstance(each, dict) and "param_groups" in each:
            return True
        if isinstance(each, sys.modules["torch"].Tensor):
            found.add(tuple(each.shape))
    return bool(shapes) and shapes <= found


def _contents(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if isinstance(value, sys.modules["torch"].nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _contents(each, depth - 1)


def _local(tensor: Any) -> Any:
    """Of a DTensor this rank's shard, which can be read without a collective."""
    return getattr(tensor, "_local_tensor", tensor)
