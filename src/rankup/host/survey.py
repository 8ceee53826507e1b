"""Everything that the preflight wants to know about one machine, in one record."""

from __future__ import annotations

import contextlib
import os
import socket
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from rankup.host import background, gpus, hardware, interfaces, limits, pci, rdma, settings

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    """`unread` maps each field that could not be read, and so has its default, to the reason.

    Containers on one machine share `boot_id`; those that also share its network have one `network_id`.
    """

    hostname: str = ""
    boot_id: str = ""
    network_id: str = ""
    platform: str = ""
    slurm_name: str = ""
    models: hardware.Hardware = field(default_factory=hardware.Hardware)
    resolved: tuple[str, ...] | None = None
    addresses: tuple[interfaces.Interface, ...] = ()
    config: settings.CommSettings = field(default_factory=lambda: settings.CommSettings({}))
    nvml: gpus.Gpus | None = None
    visible_gpus: tuple[str, ...] = ()
    bus: pci.Pci = field(default_factory=pci.Pci)
    rdma_ports: tuple[rdma.Port, ...] = ()
    shm: limits.SharedMemory | None = None
    nofile: limits.Limit = field(default_factory=limits.Limit)
    memlock: limits.Limit = field(default_factory=limits.Limit)
    unread: Mapping[str, str] = field(default_factory=dict)

    @property
    def devices(self) -> tuple[gpus.Gpu, ...]:
        """Every GPU that NVML shows, visible to the job or not."""
        return self.nvml.devices if self.nvml else ()


def take(
    *,
    with_gpus: bool = True,
    with_home: bool = True,
    environment: Mapping[str, str] = os.environ,
    root: Path = Path("/"),
) -> Survey:
    """Survey this machine for a job with that `environment`. `root` holds /sys, /proc, /dev and /etc.

    Without `with_home`, nothing is read from the home directory.
    """
    unread = {}

    def attempt(name: str, read: Callable[[], T], default: T) -> T:
        try:
            return read()
        except Exception as error:
            unread[name] = f"{type(error).__name__}: {error}"
            return default

    def from_files(name: str, read: Callable[[], T], default: T) -> T:
        """Even sysfs can hang, when it has to ask a card's firmware."""
        return attempt(name, lambda: background.patiently(read), default)

    hostname = socket.gethostname()
    boot_id = attempt("boot_id", lambda: (root / "proc/sys/kernel/random/boot_id").read_text().strip(), "")
    namespace = attempt("network_id", lambda: os.readlink("/proc/self/ns/net"), "")
    addresses: tuple[interfaces.Interface, ...] = attempt("addresses", interfaces.read, ())
    # Virtual machines restored from one snapshot share a boot id, but not their addresses.
    held = zlib.crc32(" ".join(each.address for each in addresses if not each.ip.is_link_local).encode())
    config = from_files("config", lambda: settings.read(environment, root, with_home), None) or from_files(
        "config", lambda: settings.read(environment, root, with_home=False), settings.CommSettings({})
    )
    nvml = attempt("nvml", lambda: gpus.read(root), None) if with_gpus else None
    devices = nvml.devices if nvml else ()
    visible: tuple[str, ...] = (
        attempt("visible_gpus", lambda: gpus.seen_by_job(nvml, root), ()) if with_gpus else ()
    )
    return Survey(
        hostname=hostname,
        boot_id=boot_id,
        network_id=f"{boot_id or hostname} {namespace} {held:x}",
        platform=_platform(root),
        slurm_name=os.environ.get("SLURMD_NODENAME", ""),
        models=from_files("models", lambda: hardware.read(root), hardware.Hardware()),
        resolved=attempt("resolved", lambda: interfaces.resolve(hostname), None),
        addresses=addresses,
        config=config,
        nvml=nvml,
        visible_gpus=visible,
        bus=from_files("bus", lambda: pci.read([gpu.bus_id for gpu in devices], root), pci.Pci()),
        rdma_ports=from_files("rdma_ports", lambda: rdma.read(root), ()) if devices or visible else (),
        shm=attempt("shm", lambda: limits.shared_memory(root), None),
        nofile=limits.read("nofile"),
        memlock=limits.Limit() if limits.may_lock_any_memory(root) else limits.read("memlock"),
        unread=unread,
    )


def _platform(root: Path) -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return "kubernetes"
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    with contextlib.suppress(OSError):
        if (root / ".dockerenv").exists():
            return "docker"
        if (root / "dev/dxg").exists():
            return "wsl"
    return ""
