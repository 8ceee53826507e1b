"""A machine's GPUs, cards, links and faults."""

import itertools
import uuid
from dataclasses import dataclass

from tests.support import sysfs

_GPU_CLASS, _CARD_CLASS, _BRIDGE_CLASS = "0x030200", "0x020000", "0x060400"


def every_link(gpus):
    return tuple(itertools.combinations(range(gpus), 2))


def _path(*below_the_upper_switch):
    return [
        f"0000:{bus:02x}:{device:02x}.0" for bus, device in [(0x10, 0), (0x11, 0), *below_the_upper_switch]
    ]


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
    # The cuMem calls that fail, while legacy IPC works: "sharing", "host-allocation" and "host-sharing".
    cumem_fails: tuple = ()
    # `Card`s, named mlx5_0 and so on. They are on the upper switch, equally near to all GPUs.
    cards: tuple = ()
    # Whether the cards reach GPU memory: "works", "absent" (no nvidia_peermem), or "broken" although offered.
    gpudirect: str = "works"
    # The soft and the hard limit on locked memory, in bytes, for programs that then lack CAP_IPC_LOCK.
    memlock: tuple | None = None

    def __post_init__(self):
        assert set(self.cumem_fails) <= {"sharing", "host-allocation", "host-sharing"}, self.cumem_fails
        assert self.gpudirect in ("works", "absent", "broken"), self.gpudirect

    def path(self, gpu):
        """The PCI addresses from the root port to the GPU. A switch has two: its way in and its way out."""
        switch, slot = divmod(gpu, self.per_switch)
        bus = 0x20 * (switch + 1)
        return _path((0x12, switch), (bus, 0), (bus + 1, slot), (bus + 2 + slot, 0))

    @staticmethod
    def card_path(card):
        return _path((0x12, 0x10 + card), (0x13 + card, 0))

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
        lines += [f"cumem-fails {call}" for call in self.cumem_fails]
        lines += [f"card mlx5_{card}" for card in range(len(self.cards))]
        lines.append(f"gpudirect {self.gpudirect}")
        return "\n".join(lines) + "\n"

    def write_sysfs(self, root):
        for gpu in range(self.gpus):
            self._add_device(root, self.path(gpu), _GPU_CLASS)
        for number in range(len(self.cards)):
            device = self._add_device(root, self.card_path(number), _CARD_CLASS)
            (device / "subsystem").symlink_to(root / "bus/pci")
            (card := root / f"class/infiniband/mlx5_{number}").mkdir(parents=True)
            (card / "device").symlink_to(device)
        for module in ["nvidia"] if self.gpudirect == "absent" else ["nvidia", "nvidia_peermem"]:
            (root / "module" / module).mkdir(parents=True)
            (root / "module" / module / "version").write_text("595.45.04\n")

    def _add_device(self, root, path, kind):
        device = root / "devices/pci0000:10"
        for address in path:
            device /= address
            sysfs.add_pci_device(root, device, kind if address == path[-1] else _BRIDGE_CLASS)
            (device / "config").write_bytes(sysfs.pci_config(sysfs.ACS_REDIRECTING if self.acs else 0))
        return device
