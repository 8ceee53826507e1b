"""Runs at every `import torch`, as a `torch.backends` entry point: it must be quick, and never raise."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


class _Plugins(dict[str, Any]):
    """Torch's table of plug-ins, with ours left out of `keys()`.

    Once `keys()` has any, torch stops making Gloo the default of a group such as "cpu:gloo". Installing
    rankup must not change jobs that do not use it.
    """

    def keys(self) -> Any:
        return dict.fromkeys(name for name in self if name != "RANKUP").keys()


def register() -> None:
    """Make the name "rankup" known to torch.distributed. Calling it again changes nothing."""
    # If this torch has no such interface, `init_process_group("rankup")` says that the name is unknown.
    with contextlib.suppress(Exception):
        import torch.distributed as dist

        if dist.is_available() and not hasattr(dist.Backend, "RANKUP"):
            dist.Backend.register_backend("rankup", _create, extended_api=True, devices=["cpu", "cuda"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)


def _create(options: Any, backend_options: object) -> Any:
    """`backend_options` are ignored, so that a script which passes NCCL's runs unchanged."""
    if sys.platform != "linux":
        raise RuntimeError("the rankup backend needs Linux")
    import torch

    from rankup.backend import patches
    from rankup.backend.torch_versions import has_python_backends

    patches.apply()
    ranks = options.global_ranks_in_group or range(options.group_size)
    arguments = options.store, options.group_rank, ranks, options.group_id, options.timeout
    if not has_python_backends(torch.__version__):
        from rankup.backend.group import RankupGroup

        return RankupGroup(*arguments)
    from rankup.backend.backend import RankupBackend

    backend = RankupBackend(*arguments)
    backend.describe_as(options.process_group)
    return backend
