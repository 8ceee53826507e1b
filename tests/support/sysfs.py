"""The files by which Linux describes PCI devices."""

import struct

ACS_REDIRECTING = 0x1D


def pci_config(acs_control):
    """A bridge's configuration space: error reporting first, then ACS."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x0001 | 1 << 16 | 0x148 << 20)
    struct.pack_into("<IHH", space, 0x148, 0x000D | 1 << 16, 0x5F, acs_control)
    return bytes(space)


def add_pci_device(root, device, kind):
    """Make the directory `device`, and the links in the sysfs at `root` by which it is found."""
    bus = device.parent / "pci_bus" / device.name[:7]
    bus.mkdir(parents=True, exist_ok=True)
    device.mkdir(exist_ok=True)
    facts = {"class": kind, "max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16, "numa_node": 0}
    for name, value in facts.items():
        (device / name).write_text(f"{value}\n")
    for directory, target in (("class/pci_bus", bus), ("bus/pci/devices", device)):
        link = root / directory / target.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(target)
