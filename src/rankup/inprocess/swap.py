"""Gives the job's process groups another backend than the script asks for.

The variables are read at each call, since a provisional repair may be withdrawn after torch's import.
"""

from __future__ import annotations

import functools
import importlib
import os
from typing import Any

from . import channel

# The backend to use, and (optionally) the only backends that it stands in for, with commas between.
BACKEND_VARIABLE = "RANKUP_BACKEND"
REPLACES_VARIABLE = "RANKUP_BACKEND_REPLACES"
# Set on init_process_group once the swap is in place.
MARK = "swapped_by_rankup"
# The key of a blind spot.
MIXED_GROUP = "mixed group"
_KEPT_MIXED_GROUP = (
    "A group with both Gloo and NCCL keeps both: before torch 2.14, rankup's backend cannot replace Gloo "
    "alone. Make a separate Gloo group for tensors on the CPU."
)


def in_default_group(c10d: Any, arguments: dict[str, Any]) -> None:
    """Changes the arguments of init_process_group."""
    if os.environ.get(BACKEND_VARIABLE):
        device = getattr(arguments.get("device_id"), "type", None)
        asked = arguments.get("backend") or c10d.Backend.default_device_backend_map.get(device, "")
        _swap(c10d, arguments, asked)


def in_subgroup(c10d: Any, arguments: dict[str, Any]) -> None:
    """Changes the arguments of new_group."""
    if os.environ.get(BACKEND_VARIABLE):
        _swap(c10d, arguments, arguments.get("backend") or c10d.get_backend())


def _swap(c10d: Any, arguments: dict[str, Any], asked: str) -> None:
    chosen = os.environ[BACKEND_VARIABLE]
    replaces = set(filter(None, os.environ.get(REPLACES_VARIABLE, "").split(",")))
    if not (backend := choose(_by_device(c10d, asked), chosen, replaces)):
        return
    if "rankup" in backend:
        # torch does this on import, unless TORCH_DEVICE_BACKEND_AUTOLOAD is off.
        importlib.import_module("rankup.backend.autoload").register()
        # In an older torch our backend is a whole process group, and would take NCCL's place too.
        if backend != chosen and release(c10d.torch.version) < (2, 14):
            channel.report_blind_spot(MIXED_GROUP, _KEPT_MIXED_GROUP)
            return
    arguments["backend"] = backend
    if "nccl" not in backend:
        arguments.pop("pg_options", None)
    if "nccl" not in backend and "rankup" not in backend:
        arguments.pop("device_id", None)


def choose(asked: dict[str, str], chosen: str, replaces: set[str]) -> str:
    """The backend string for a group that has the backends `asked`, by device. Empty to leave it alone."""
    # MPI's ranks come from its own runtime, and have no store to meet at. A fake group has no peers.
    if {"mpi", "fake"} & set(asked.values()):
        return ""
    goes = {device for device, name in asked.items() if family(name) in replaces or name == chosen}
    if replaces and not goes:
        return ""
    if replaces and any(family(name) == "nccl" and device not in goes for device, name in asked.items()):
        return ",".join(f"{device}:{chosen if device in goes else name}" for device, name in asked.items())
    return chosen


def family(name: str) -> str:
    """From torch 2.14, NCCL also goes by nccl2, nccl-lazy and nccl-legacy."""
    return "nccl" if name.startswith("nccl") else name


def release(version: Any) -> tuple[int, ...]:
    """`version` is the module torch.version."""
    return tuple(map(int, version.__version__.split(".")[:2]))


def _by_device(c10d: Any, asked: str) -> dict[str, str]:
    """A plain name stands for any device. With none, the choice is torch's, and depends on the machine."""
    asked = str(asked).lower()
    if asked in ("", "undefined"):
        asked = str(c10d.BackendConfig(c10d.Backend.UNDEFINED))
    return dict(part.rpartition(":")[::2] for part in asked.split(","))


def split_anyway(c10d: Any, split_group: Any) -> Any:
    """The new backend may be unable to split. `new_group` makes the same subgroups."""
    import inspect

    signature = inspect.signature(split_group)
    # Before 2.14 torch sorts the ranks, and gives None to a rank outside the groups.
    keeps_order = release(c10d.torch.version) >= (2, 14)

    @functools.wraps(split_group)
    def split(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        parent = arguments.get("parent_pg") or c10d._get_default_group()
        backend = c10d.get_backend(parent)
        if (
            "nccl" in backend
            or backend != os.environ.get(BACKEND_VARIABLE)
            or not arguments.get("split_ranks")
        ):
            return split_group(*args, **kwargs)
        ours = next((ranks for ranks in arguments["split_ranks"] if parent.rank() in ranks), None)
        if ours is None:
            return c10d.GroupMember.NON_GROUP_MEMBER if keeps_order else None
        return c10d.new_group(
            [c10d.get_global_rank(parent, rank) for rank in ours],
            timeout=arguments.get("timeout"),
            backend=backend,
            use_local_synchronization=True,
            group_desc=arguments.get("group_desc"),
            **({"sort_ranks": False} if keeps_order else {}),
        )

    return split
