"""The `Backend` that torch 2.14 and later put inside a process group of their own, behind the dispatcher."""

# One Python method stands for each set of overloads, which mypy does not accept as an override.
# mypy: disable-error-code="override, misc, call-arg"

from __future__ import annotations

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Backend, ProcessGroup, Store

from rankup.backend.collectives import NAME, Collectives


class RankupBackend(Collectives, Backend):
    # With `device_id`, torch makes the groups of a `DeviceMesh` by splitting, and 2.14 does not ask first.
    supports_splitting = True
    # Before 2.16, reading one that is left to the base class recurses without end.
    supports_coalescing = supports_time_estimate = supports_shrinking = False
    supports_reconfigure = supports_window = False

    def __init__(self, store: Store, rank: int, ranks: Sequence[int], name: str, timeout: timedelta) -> None:
        Backend.__init__(self, rank, len(ranks))
        self._splits: weakref.WeakValueDictionary[str, RankupBackend] = weakref.WeakValueDictionary()
        self._join(store, rank, ranks, name, timeout)

    def describe_as(self, group: ProcessGroup) -> None:
        """Torch gives the group its description only after it has made the backend."""
        reference = weakref.ref(group)
        self._communicator.recorder.describe = lambda: getattr(reference(), "group_desc", "")

    allreduce_sparse = Collectives.allreduce  # Where the dispatcher sends sparse CUDA tensors.

    @property
    def options(self) -> Any:
        options: Any = Backend.Options(NAME, timedelta(seconds=self._communicator.timeout))
        options.global_ranks_in_group = self._ranks
        return options

    def split(self, store: Store, ranks: Sequence[int], options: Any) -> RankupBackend | None:
        if self._rank not in ranks:
            return None
        # Torch may ask once for each type of device, and keeps only the first answer.
        child = self._splits.get(options.group_name)
        if child is None or child._communicator.closed:
            members = [self._ranks[rank] for rank in ranks]
            child = RankupBackend(
                store, ranks.index(self._rank), members, options.group_name, options._timeout
            )
            description = getattr(options, "group_desc", "")
            child._communicator.recorder.describe = lambda: description
            self._splits[options.group_name] = child
        return child

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing of the ranks outside it."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """No link depends on the device."""
