"""What may change on a machine from one minute to the next: the counterpart of its `survey`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankup.host import background, cgroup, gpu_health, gpus, rdma, storage


@dataclass(frozen=True)
class MachineHealth:
    """`unread` maps each field that could not be read, and so has its default, to the reason."""

    # On the machine's own clock.
    at: float = 0.0
    gpus: tuple[gpu_health.GpuHealth, ...] = ()
    # The error counters of each active RDMA port.
    ports: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    directories: tuple[storage.Directory, ...] = ()
    limits: cgroup.CgroupLimits = field(default_factory=cgroup.CgroupLimits)
    unread: Mapping[str, str] = field(default_factory=dict)


class HealthReading:
    """All of it begins at once, and each part that fails or hangs costs only itself.

    A `thorough` one adds what takes longer: the GPUs' links and clocks, and every remote mount.
    """

    def __init__(
        self, paths: Sequence[str] = (), *, with_gpus: bool, thorough: bool = False, root: Path = Path("/")
    ) -> None:
        """`paths` are where the job writes, beside the usual places."""
        self._root = root
        self._with_gpus, self._thorough = with_gpus, thorough
        self._limits = background.start(lambda: cgroup.read(root))
        self._unread: dict[str, str] = {}
        self._storage: storage.StorageQuery | None = None
        self.read_devices_again()
        try:
            mounts = storage.remote_mounts(root) if thorough else ()
            self._storage = storage.StorageQuery([*paths, *storage.usual_directories()], mounts)
        except OSError as error:
            self._unread["directories"] = str(error)

    def read_devices_again(self) -> None:
        self._devices_at = time.monotonic()
        readers: dict[str, Callable[[], Any]] = {
            "gpus": functools.partial(gpu_health.read, self._thorough, self._root),
            "ports": functools.partial(rdma.error_counters, self._root),
        }
        # What has hung once is not waited for again.
        self._devices = {
            name: background.start(read)
            for name, read in readers.items()
            if self._with_gpus and name not in self._unread
        }

    def directories(self, patience: float) -> tuple[storage.Directory, ...]:
        """The file systems get `patience` seconds from the start of this reading."""
        try:
            return self._storage.result(patience) if self._storage else ()
        except OSError as error:
            self._unread["directories"] = str(error)
            return ()

    def result(self, storage_patience: float, patience: float = gpus.NVML_TIMEOUT + 2) -> MachineHealth:
        """The devices get `patience` seconds at most."""
        found: dict[str, Any] = {}
        for name, reading in {**self._devices, "limits": self._limits}.items():
            limit = patience if name == "gpus" else min(patience, background.PATIENCE)
            if not futures.wait([reading], self._devices_at + limit - time.monotonic()).done:
                self._unread[name] = f"there is no answer within {limit:g} s"
            elif error := reading.exception():
                self._unread[name] = str(error) or type(error).__name__
            else:
                found[name] = reading.result()
        found["directories"] = self.directories(storage_patience)
        return MachineHealth(self._devices_at, unread=dict(self._unread), **found)

    def close(self) -> None:
        if self._storage:
            self._storage.close()
