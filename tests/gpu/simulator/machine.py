"""A machine's GPUs, links and faults, and a test host that has them."""

import itertools
import os
import sys
import uuid
from dataclasses import dataclass

from tests.gpu.simulator import software
from tests.support import sysfs

_GPU_CLASS, _BRIDGE_CLASS = "0x030200", "0x060400"


def every_link(gpus):
    return tuple(itertools.combinations(range(gpus), 2))


@dataclass(frozen=True)
class Machine:
    """`per_switch` GPUs share a PCIe switch, and those switches share another. A link is a pair of GPUs."""

    gpus: int
    per_switch: int = 4
    nvlinks: tuple = ()
    # Links that lose P2P writes, and links that flip bits in them.
    swallowing: tuple = ()
    corrupting: tuple = ()
    # Every bridge has ACS on. It is only there to be seen: whether it breaks a link is another matter.
    acs: bool = False
    # How many peers a GPU can map, and the GPUs that a display server has already joined to each other.
    peer_limit: int | None = None
    display: tuple = ()
    # GPUs that neither NVML nor CUDA shows here, as in a container.
    hidden: tuple = ()
    # NVML has been upgraded under a running driver, and refuses to start. CUDA still works.
    nvml_mismatch: bool = False
    # NCCL gives up when NVML does not find a GPU, as 2.18.3 to 2.21.5 do.
    fatal_nvml_lookup: bool = False

    def path(self, gpu):
        """The PCI addresses from the root port to the GPU. A switch has two: its way in and its way out."""
        switch, slot = divmod(gpu, self.per_switch)
        bus = 0x20 * (switch + 1)
        addresses = [(0x10, 0), (0x11, 0), (0x12, switch), (bus, 0), (bus + 1, slot), (bus + 2 + slot, 0)]
        return [f"0000:{bus:02x}:{device:02x}.0" for bus, device in addresses]

    def describe(self, hostname):
        """The text that native/machine.cpp reads."""
        lines = [
            f"gpu {self.path(gpu)[-1]} GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{gpu}.{hostname}')} "
            f"{gpu // self.per_switch} {gpu in self.hidden:d} {gpu in self.display:d}"
            for gpu in range(self.gpus)
        ]
        lines += [f"nvlink {one} {other}" for one, other in self.nvlinks]
        for fault, links in (("swallows", self.swallowing), ("corrupts", self.corrupting)):
            lines += [f"{fault} {one} {other}\n{fault} {other} {one}" for one, other in links]
        if self.peer_limit is not None:
            lines.append(f"peer-limit {self.peer_limit}")
        if self.nvml_mismatch:
            lines.append("nvml-mismatch")
        if self.fatal_nvml_lookup:
            lines.append("fatal-nvml-lookup")
        return "\n".join(lines) + "\n"

    def write_sysfs(self, root):
        for gpu in range(self.gpus):
            device = root / "devices/pci0000:10"
            for address in self.path(gpu):
                device /= address
                is_gpu = address == self.path(gpu)[-1]
                sysfs.add_pci_device(root, device, _GPU_CLASS if is_gpu else _BRIDGE_CLASS)
                (device / "config").write_bytes(sysfs.pci_config(sysfs.ACS_REDIRECTING if self.acs else 0))


class SimulatedNode:
    """Puts `machine` into a test host or a container. Use it wherever a test host goes.

    With no `torch_release`, programs get the bare libnccl and the tests' own Python.
    """

    def __init__(self, host, machine, directory, torch_release=None):
        self._host, self._directory = host, directory
        self.gpus = machine.gpus - len(machine.hidden)
        directory.mkdir(exist_ok=True)
        (directory / "hardware").write_text(machine.describe(host.name))
        (directory / "states").write_bytes(bytes(machine.gpus))
        machine.write_sysfs(directory / "sys")
        host.sh(
            f"mount --bind {directory}/sys/class/pci_bus /sys/class/pci_bus;"
            f"mount --bind {directory}/sys/bus/pci/devices /sys/bus/pci/devices;"
            "mount -t tmpfs driver /proc/driver; mkdir /proc/driver/nvidia"
        )
        programs = software.programs(torch_release) if torch_release else os.path.dirname(sys.executable)
        self.python = f"{programs}/python"
        self._env = {
            "SIMULATED_MACHINE": directory,
            "LD_LIBRARY_PATH": software.LIBRARIES,
            # torch finds its own CUDA runtime and libnccl by their paths, which only this overrides.
            "LD_PRELOAD": software.LIBRARIES / ("libnewer_nccl.so" if torch_release else "libcuda.so.1"),
            "PATH": f"{programs}:{os.environ['PATH']}",
            "PYTHONPATH": software.CHECKOUT / "src",
            "OMP_NUM_THREADS": 1,
        }

    def __getattr__(self, name):
        return getattr(self._host, name)

    def command(self, *argv, cwd=None):
        settings = [f"{name}={value}" for name, value in self._env.items()]
        return self._host.command("env", *settings, *argv, cwd=cwd)

    def stop_gpu(self, gpu, *, after_sending=False):
        """It finishes nothing more, silently: from now, or once its peers have its next collective."""
        with (self._directory / "states").open("r+b") as file:
            file.seek(gpu)
            file.write(b"\2" if after_sending else b"\1")
