"""`rankup run SCRIPT`: the installed torchrun, with the flags that the user gave."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import sys

from rankup.errors import UsageError
from rankup.launch import flags
from rankup.launch.launcher import Command, Launcher, Placement
from rankup.wire.layout import Layout, join_address


class Torchrun(Launcher):
    is_torchrun = True

    def __init__(
        self, args: argparse.Namespace, unknown_flags: list[str], script: list[str], layout: Layout
    ) -> None:
        """`unknown_flags` may be those of a newer torchrun."""
        super().__init__(script, layout)
        if not importlib.util.find_spec("torch"):
            raise UsageError(
                "torch is not installed: install the build that fits your CUDA, or rankup[torch]"
            )
        _require_script(args, script[0])
        self._args, self._unknown_flags = args, unknown_flags
        names = flags.setting(args, "signals_to_handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT").split(",")
        self.forwards = frozenset(getattr(signal, name.strip(), 0) for name in names)
        waits = flags.setting(
            args, "shutdown_timeout", os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
        )
        # A moment longer than torchrun, which kills the ranks itself.
        self.grace = flags.whole_number("--shutdown-timeout", waits) + 2.0

    def command(self, placement: Placement) -> Command:
        layout, changes = self.layout, dict[str, object]()
        if placement.one_port and layout.node_rank is None and not layout.spare_nodes:
            # c10d rendezvous opens a second store on a random port. The roll call has done its work.
            changes.update(rdzv_backend="static", node_rank=placement.node_rank, rdzv_conf="")
        if changes or placement.store_port != layout.master_port:
            changes.update(rdzv_endpoint=join_address(layout.master_addr, placement.store_port))
        if layout.node_rank is None and layout.max_nodes > 1 and "rdzv_backend" not in changes:
            # The node that led the roll call has the port, so it must host the store.
            conf = flags.setting(self._args, "rdzv_conf")
            changes.update(rdzv_conf=f"{conf}{',' * bool(conf)}is_host={int(placement.node_rank == 0)}")
        options = [*self._unknown_flags, *flags.torchrun_arguments(self._args, **changes)]
        return Command([sys.executable, "-c", _MAIN, *options, *self.argv])


# Not `-m`, which would put the working folder on torchrun's own import path.
_MAIN = (
    "import sys; sys.path[:] = filter(None, sys.path); sys.argv[0] = 'torchrun'; "
    "from torch.distributed.run import main; main()"
)


def _require_script(args: argparse.Namespace, script: str) -> None:
    if flags.setting(args, "no_python", "0") != "0":
        if not shutil.which(script):
            raise UsageError(f"{script}: no such program")
    elif flags.setting(args, "module", "0") == "0" and not os.path.exists(script):
        raise UsageError(f"{script}: no such script. To run another command, put -- before it.")
