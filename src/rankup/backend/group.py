"""The `ProcessGroup` for torch up to 2.13, where a `Backend` cannot be written in Python."""

# One Python method stands for each set of overloads, which mypy does not accept as an override.
# mypy: disable-error-code="override, assignment, misc"

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from rankup.backend.collectives import Collectives
from rankup.backend.dispatch import show_to_modes
from rankup.backend.dynamo import never_compiled
from rankup.backend.work import Handle, Work

# The names that torch used before 2.13, and still has.
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
}


@never_compiled
class RankupGroup(Collectives, dist.ProcessGroup):
    # Torch asks a backend for these.
    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, len(ranks))  # type: ignore[call-arg]
        self._store = store
        self._name = name
        self._join(store, rank, ranks, name, timeout)

    _allgather_base = Collectives.all_gather_single
    allgather_into_tensor_coalesced = Collectives.all_gather_single_coalesced
    _reduce_scatter_base = Collectives.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Collectives.reduce_scatter_single_coalesced
    alltoall_base = Collectives.all_to_all_single

    def _under_modes(self, issue: Callable[[], Handle], name: str, /, *args: Any, **kwargs: Any) -> Handle:
        empty = dist.ProcessGroup(self._rank, self._size)  # type: ignore[call-arg]
        dispatch = functools.partial(getattr(empty, _OLDER_NAMES.get(name, name)), *args, **kwargs)
        return show_to_modes(dispatch, issue)

    def rank(self) -> int:
        """Torch asks in most calls, and its own answer takes a microsecond."""
        return self._rank

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    _get_backend_name = Collectives.getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._communicator.recorder.describe()

    def setGroupDesc(self, description: str) -> None:
        self._communicator.recorder.describe = lambda: description

    # Older releases call these without passing through the four above.
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc
    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def get_group_store(self) -> Store:
        return self._store

    def _get_backend(self, device: torch.device) -> RankupGroup:
        """A Python process group is its own backend, for every device."""
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    @property
    def bound_device_id(self) -> None:
        """Never bound: torch would make subgroups by `split_group`, which needs a `Backend`."""

    @bound_device_id.setter
    def bound_device_id(self, device: torch.device | None) -> None:
        pass
