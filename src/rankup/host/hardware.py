"""Which models a machine is built from. Only machines that agree in these can be expected to be as fast."""

from __future__ import annotations

import contextlib
import itertools
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Hardware:
    """In a cloud, `product` is often the instance type. `cards` are the network cards' PCI ids."""

    product: str = ""
    cpu: str = ""
    cpus: int = 0
    cards: tuple[str, ...] = ()


def read(root: Path = Path("/")) -> Hardware:
    devices = [*root.glob("sys/class/net/*/device"), *root.glob("sys/class/infiniband/*/device")]
    cards = {f"{text(each / 'vendor')}:{text(each / 'device')}".replace("0x", "") for each in devices}
    product = text(root / "sys/class/dmi/id/product_name")
    return Hardware(product, _cpu(root), os.cpu_count() or 0, tuple(sorted(cards - {":"})))


def text(path: Path) -> str:
    """A value in sysfs. Empty if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cpu(root: Path) -> str:
    """Only the first is read, since Linux may wake each CPU to describe it. Arm's have no name."""
    with contextlib.suppress(OSError), (root / "proc/cpuinfo").open(errors="replace") as lines:
        rows = (line.partition(":") for line in itertools.takewhile(str.strip, lines))
        facts = {name.strip(): value.strip() for name, _, value in rows}
        return facts.get("model name") or facts.get("cpu") or facts.get("CPU part", "")
    return ""
