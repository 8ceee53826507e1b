"""Keeps what a collective has worked out, so that the core can repeat it.

An operation is compiled into a schedule, which serves every equal call whose buffers have the same layout. If
the tensors need no copies and no last touch, the core also gets the fingerprint of the arguments with which
torch made the call. It then knows the next such call by itself, and no more of the backend's Python runs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rankup.backend import options
from rankup.backend.algorithms.context import Compiled, GroupContext
from rankup.backend.calls import CallSignature
from rankup.backend.native import core
from rankup.backend.operations import Operation
from rankup.backend.recorder import Recorded, recorded
from rankup.backend.staging import Staging

_MOST_KEPT = 256
_MOST_STEPS = 8192  # In all. Each takes about 150 bytes.

if core:
    core.know_options(options.offsets())

Fingerprint = tuple[bytes, list[torch.Tensor]]
"""A key, and the tensors among the arguments."""


class Repeat(NamedTuple):
    """The core's `Runner` reads the first four."""

    schedule: core.Schedule
    digest: bytes
    order: bytes  # For each buffer of the schedule, its place among the fingerprint's tensors.
    recorded: Recorded
    outputs: bytes  # Their places.


class Repeats:
    def __init__(self, context: GroupContext) -> None:
        self.by_fingerprint: dict[bytes, Repeat] = {}
        self._context = context
        self._compiled: dict[tuple[CallSignature, bytes], Compiled | None] = {}
        self._steps = 0

    def run(self, operation: Operation, staging: Staging, fingerprint: Fingerprint | None) -> str:
        """Run it, in its turn, and return the name of its algorithm."""
        context, call = self._context, operation.call
        tensors = operation.tensors()
        buffers = [] if operation.sparse else [staging[tensor] for tensor in tensors]
        if not context.uses_core or (layout := core.layout(buffers)) is None:
            return operation.run(context, staging)
        if max(len(self._compiled), len(self.by_fingerprint)) >= _MOST_KEPT or self._steps > _MOST_STEPS:
            self.clear()
        try:
            compiled = self._compiled[call, layout]
        except KeyError:
            compiled = context.compile(buffers, lambda: operation.run(context, staging))
            self._compiled[call, layout] = compiled
            self._steps += compiled.steps if compiled else 0
        if compiled is None:
            return operation.run(context, staging)
        context.run_compiled(compiled.schedule, buffers)
        if fingerprint and not operation.finish and fingerprint[0] not in self.by_fingerprint:
            places = {id(tensor): place for place, tensor in enumerate(fingerprint[1])}
            order, outputs = (
                bytes(places[id(each)] for each in side) for side in (tensors, operation.outputs)
            )
            record = recorded(call, operation.inputs)
            self.by_fingerprint[fingerprint[0]] = Repeat(
                compiled.schedule, call.digest, order, record, outputs
            )
        return compiled.algorithm

    def clear(self) -> None:
        self.by_fingerprint.clear()
        self._compiled.clear()
        self._steps = 0
