"""Asks torch, in a child, about devices that NVML cannot describe: other makers', or all if it is broken."""

from __future__ import annotations

import functools
import os
import sys

from rankup import records
from rankup.host import child

# A first import from a network file system can take minutes.
_TIMEOUT = 240.0


def gpus() -> tuple[str, ...]:
    """A name for each GPU that torch sees, which is the same in every process that sees that GPU."""
    return records.decode(tuple[str, ...], _ask("gpus") or [])


def local_world_size(nproc_per_node: str) -> int:
    """What torchrun makes of a word such as `auto`. 0 if it refuses it, or there is no torch."""
    return records.decode(int, _ask("ranks", nproc_per_node) or 0)


def _ask(*question: str) -> object:
    return _ask_once(question, frozenset(os.environ.items()))


@functools.cache
def _ask_once(question: tuple[str, ...], environment: object) -> object:
    """The answer holds for one `environment`, which selects the devices."""
    return child.ask(__name__, *question, timeout=_TIMEOUT).answer


def _answer(question: str, word: str = "") -> object:
    if question == "ranks":
        from torch.distributed.run import determine_local_world_size

        return determine_local_world_size(word)
    import torch

    # This makes no context, so it takes no memory from the job. Some AMD GPUs all have one UUID.
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [" ".join(str(getattr(each, name, "")) for name in ("uuid", "pci_bus_id")) for each in devices]


if __name__ == "__main__":
    child.answer(_answer(*sys.argv[1:]))
    os._exit(0)  # unloading torch takes long
