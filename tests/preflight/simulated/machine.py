"""A GPU machine on disk: NVML's answers, a sysfs tree, and the faults that its NCCL will show."""

import json
import os
from pathlib import Path

from tests.support import sysfs

HERE = Path(__file__).parent


class Machine:
    """GPUs come in islands of `island`: `near` each other inside one, and `far` from the rest."""

    def __init__(self, root, gpus=2, *, first=0, island=8, near="PIX", far="PHB", nccl="2.21.5", faults=()):
        self.root = root
        self.nvml = {
            "error": "",
            "driver": "550.54.15",
            "cuda": 12040,
            "near": near,
            "far": far,
            "fabric_state": 0,
            "gpus": [
                {
                    "uuid": f"GPU-{number:04x}",
                    "bus_id": f"0000:{number + 26:02x}:00.0",
                    "island": number // island,
                }
                for number in range(first, first + gpus)
            ],
        }
        self.runtime = {"nccl": nccl, "cuda": "12.4", "faults": list(faults)}
        self.write("dev/nvidiactl", "")
        self.write("proc/sys/kernel/random/boot_id", "one-boot\n")
        (root / "dev/shm").symlink_to("/dev/shm")
        (root / "sys/bus/pci/devices").mkdir(parents=True)
        self.bridge = root / "sys/devices/pci0000:00/0000:00:01.0"
        for gpu in self.nvml["gpus"]:
            (self.bridge / gpu["bus_id"]).mkdir(parents=True)
            (root / "sys/bus/pci/devices" / gpu["bus_id"]).symlink_to(self.bridge / gpu["bus_id"])
        self.set_acs(0)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def set_acs(self, control):
        self.bridge.mkdir(parents=True, exist_ok=True)
        (self.bridge / "config").write_bytes(sysfs.pci_config(control))

    def set_iommu(self, kind):
        for gpu in self.nvml["gpus"]:
            self.write(self.bridge / gpu["bus_id"] / "iommu_group/type", kind + "\n")

    def add_rdma(self, device, link="Ethernet", active=True):
        """A RoCE port has the usual table: link-local v1 and v2, then IPv4 v1 and v2, then empty entries."""
        port = f"sys/class/infiniband/{device}/ports/1"
        self.write(f"{port}/link_layer", link + "\n")
        self.write(f"{port}/state", "4: ACTIVE\n" if active else "1: DOWN\n")
        gids = 2 * ["fe80:0000:0000:0000:0e42:a1ff:fe00:0001"] + 2 * ["0000:" * 5 + "ffff:c612:0001"]
        for index, gid in enumerate([*gids, "0000:" * 7 + "0000"]):
            self.write(f"{port}/gids/{index}", gid + "\n")
            self.write(f"{port}/gid_attrs/types/{index}", "RoCE v2\n" if index % 2 else "IB/RoCE v1\n")

    def env(self):
        """Write the answers out, and return the environment in which they are given."""
        self.write("nvml.json", json.dumps(self.nvml))
        self.write("runtime.json", json.dumps(self.runtime))
        path = filter(None, [str(HERE / "bindings"), os.environ.get("PYTHONPATH")])
        return {"SIMULATED_MACHINE": str(self.root), "PYTHONPATH": os.pathsep.join(path)}
