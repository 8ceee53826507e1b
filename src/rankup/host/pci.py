"""What sysfs says about the way between the GPUs: ACS on the bridges, the IOMMU and NVSwitches."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_FIRST_EXTENDED_CAPABILITY = 0x100
_ACS_CAPABILITY = 0x000D
_ACS_REDIRECTS = 0b1100  # P2P request redirect and P2P completion redirect


@dataclass(frozen=True)
class Pci:
    """Bus ids: of GPUs that sysfs lacks, bridges that redirect P2P, and GPUs behind a translating IOMMU."""

    missing: tuple[str, ...] = ()
    acs_bridges: tuple[str, ...] = ()
    acs_readable: bool = True
    translated: tuple[str, ...] = ()
    nvswitches: int = 0


def read(gpu_bus_ids: Sequence[str], root: Path = Path("/")) -> Pci:
    missing, translated = [], []
    bridges: dict[str, bool | None] = {}
    for bus_id in filter(None, gpu_bus_ids):
        device = root / "sys/bus/pci/devices" / bus_id
        if not device.exists():
            missing.append(bus_id)
            continue
        with contextlib.suppress(OSError):
            if (device / "iommu_group/type").read_text().startswith("DMA"):
                translated.append(bus_id)
        for bridge in device.resolve().parents:
            if _BUS_ID.fullmatch(bridge.name) and bridge.name not in bridges:
                bridges[bridge.name] = _redirects(bridge / "config")
    switches = root / "proc/driver/nvidia-nvswitch/devices"
    return Pci(
        missing=tuple(missing),
        acs_bridges=tuple(sorted(name for name, redirects in bridges.items() if redirects)),
        acs_readable=None not in bridges.values(),
        translated=tuple(translated),
        nvswitches=len(os.listdir(switches)) if switches.is_dir() else 0,
    )


def _redirects(config: Path) -> bool | None:
    """Whether ACS sends P2P traffic up to the CPU. None if unreadable: only root gets past byte 64."""
    try:
        space = config.read_bytes()
    except OSError:
        return None
    if len(space) < _FIRST_EXTENDED_CAPABILITY:
        return None
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        header, _, control = struct.unpack_from("<IHH", space, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(control & _ACS_REDIRECTS)
        offset = header >> 20
    return False
