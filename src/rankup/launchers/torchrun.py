"""torchrun itself, with the flags that the user gave."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import sys

from rankup.control.port import free_port, is_free
from rankup.errors import UsageError
from rankup.job.spec import JobSpec, join_address
from rankup.launchers import flags, words
from rankup.launchers.launcher import Command, Launcher, Placement

# Not `-m`, which would put the working folder on torchrun's own import path.
_MAIN = (
    "import sys; sys.path[:] = filter(None, sys.path); sys.argv[0] = 'torchrun'; "
    "from torch.distributed.run import main; main()"
)
# torchrun keeps one store for all rounds. A node that joins in a later round never learns its address, and
# restarted ranks find their predecessors' keys in it.
_FRESH_STORES = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Torchrun(Launcher):
    ranks_are = "its children"
    is_agent = True

    def __init__(
        self,
        program: list[str],
        args: argparse.Namespace,
        rest: list[str],
        spec: JobSpec,
        placed: bool = False,
    ) -> None:
        """`rest` follows the flags in `args`. `placed`: `spec` is a scheduler's, and not in the flags."""
        super().__init__(rest, spec)
        self._program, self._args, self._placed = program, args, placed
        self.python = os.environ.get("PYTHON_EXEC") or words.interpreter(program[0])
        names = flags.setting(args, "signals_to_handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT").split(",")
        self.forwards = frozenset(getattr(signal, name.strip(), 0) for name in names)
        waits = flags.setting(
            args, "shutdown_timeout", os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30")
        )
        # A moment longer than torchrun, which kills the ranks itself.
        self.grace = flags.whole_number("--shutdown-timeout", waits) + 2.0

    def command(self, placement: Placement) -> Command:
        spec, changes = self.spec, dict[str, object]()
        dynamic = spec.node_rank is None
        # c10d rendezvous opens a second store, on a random port. Ours has done its work.
        if self._placed or (dynamic and placement.one_port and not spec.extra_nodes):
            changes.update(rdzv_backend="static", rdzv_conf="", node_rank=placement.node_rank)
            changes.update(nnodes=spec.nnodes, nproc_per_node=spec.nproc)
        if changes or placement.store_port != spec.master_port:
            changes.update(rdzv_endpoint=join_address(spec.master_addr, placement.store_port))
        if not placement.store_port and not is_free(flags.STATIC_PORT):
            # Only newer releases of torchrun look for a free port themselves.
            changes.update(master_port=free_port())
        if dynamic and spec.max_nodes > 1 and "rdzv_backend" not in changes:
            # The node that led the rendezvous has the port, so it must host the store.
            conf = flags.setting(self._args, "rdzv_conf")
            changes.update(rdzv_conf=f"{conf}{',' * bool(conf)}is_host={int(placement.node_rank == 0)}")
        argv = [*self._program, *flags.torchrun_arguments(self._args, **changes), *self.argv]
        has_rounds = spec.extra_nodes or flags.setting(self._args, "max_restarts", "0") != "0"
        return Command(argv, {_FRESH_STORES: os.environ.get(_FRESH_STORES, "1")} if has_rounds else {})


def installed() -> list[str]:
    """The torchrun of the interpreter that runs rankup."""
    if not importlib.util.find_spec("torch"):
        raise UsageError("torch is not installed: install the build that fits your CUDA, or the torch extra")
    return [sys.executable, "-c", _MAIN]


def from_command(argv: list[str], options_at: int, join_timeout: float | None) -> Torchrun:
    """For `rankup run -- torchrun ...`."""
    parser = argparse.ArgumentParser(prog="torchrun", add_help=False)
    flags.add_layout_options(parser)
    flags.add_passing_options(parser)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    args, unknown_flags = parser.parse_known_args(
        argv[options_at:], argparse.Namespace(join_timeout=join_timeout)
    )
    spec = flags.read_spec(args, args.script[0] if args.script else "")
    return Torchrun(argv[:options_at], args, [*unknown_flags, *args.script], spec)


def as_one_rank(args: argparse.Namespace, script: list[str]) -> list[str]:
    """The command that torchrun would start each rank with."""
    if flags.is_on(args, "no_python"):
        return script
    return [
        os.environ.get("PYTHON_EXEC", sys.executable),
        "-u",
        *["-m"] * flags.is_on(args, "module"),
        *script,
    ]


def require_script(args: argparse.Namespace, script: str) -> None:
    if flags.is_on(args, "no_python"):
        if not shutil.which(script):
            raise UsageError(f"{script}: no such program")
    elif not flags.is_on(args, "module") and not os.path.exists(script):
        raise UsageError(f"{script}: no such script. To run another command, put -- before it.")
