"""All-reduce of a sparse COO tensor, as DDP needs for the gradients of sparse embeddings.

Every rank gathers all ranks' entries, and adds them up in the same order.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from rankup.backend.algorithms.all_gather import all_gather
from rankup.backend.algorithms.context import GroupContext
from rankup.backend.calls import signature_of
from rankup.backend.operations import Operation
from rankup.backend.reduction import reduction_of
from rankup.backend.staging import Staging, bytes_of
from rankup.backend.transport.exchange import Disagreement


def all_reduce(tensor: torch.Tensor, op: Any, ranks: int) -> Operation:
    name = reduction_of(op, tensor.dtype, ranks).name
    if name != "sum":
        raise ValueError(f"sparse all_reduce supports only ReduceOp.SUM, not {name.upper()}")
    sparse_dim = tensor.sparse_dim()

    def run(context: GroupContext, staging: Staging) -> str:
        context.needs_python()
        copier = staging.devices.get(tensor.device)
        ordered = copier.ordered if copier else contextlib.nullcontext
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            with ordered():
                own = tensor.detach().cpu().coalesce()
            count = torch.tensor([len(own.values())], device="cpu")
            counts = _concatenate(context, count, [1] * ranks).tolist()
            if not all(0 <= each <= tensor.shape[:sparse_dim].numel() for each in counts):
                raise Disagreement
            indices = _concatenate(context, own.indices().t(), counts).t()
            values = _concatenate(context, own.values(), counts)
            total = torch.sparse_coo_tensor(
                indices, values, tensor.shape, device="cpu", check_invariants=True
            )
            with ordered():
                tensor.copy_(total.coalesce().to(tensor.device))
        return "all-gather of the entries"

    detail = f"sparse {list(tensor.shape)} with sparse_dim {sparse_dim}, sum"
    return Operation(
        signature_of("all_reduce", ((tensor.numel(), tensor.dtype),), detail),
        [tensor],
        [tensor],
        run,
        sparse=True,
    )


def _concatenate(context: GroupContext, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    own = rows.contiguous()
    gathered = own.new_empty((sum(counts), *own.shape[1:]))
    all_gather(context, bytes_of(own), [bytes_of(part) for part in torch.split(gathered, counts)])
    return gathered
