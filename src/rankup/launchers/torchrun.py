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

# Not `-m`, which would put the working directory on torchrun's own import path. Keeping the garbage
# collector off torch's objects saves a third of the import, and most of the exit.
_IMPORT = (
    "import gc, sys; sys.path[:] = filter(None, sys.path); sys.argv[0] = 'torchrun'; "
    "gc.disable(); from torch.distributed.run import main; gc.freeze(); gc.enable()"
)
_MAIN = f"{_IMPORT}; main()"
_STANDBY = f"""{_IMPORT}
import json, os
with open(int(sys.argv[1])) as orders:
    argv, changes = json.load(orders)
for name, value in changes.items():
    os.environ.pop(name, None) if value is None else os.environ.update({{name: value}})
sys.argv[1:] = argv[3:]
main()"""
# torchrun keeps one store for all its rounds. A node that joins in a later round never learns its address,
# and restarted ranks find their predecessors' keys in it.
_FRESH_STORES = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


class Torchrun(Launcher):
    ranks_are = "its children"
    is_agent = True
    movable = True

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
        self.max_restarts = flags.max_restarts(args)
        self.restarts_itself = flags.meets_elsewhere(args) and flags.setting(args, "nnodes", "1") not in (
            "1",
            "1:1",
        )
        self.can_stand_by = program[1:] == ["-c", _MAIN]
        self.script = next((word for word in rest if not word.startswith("-")), "")

    def command(self, placement: Placement) -> Command:
        spec, changes = self.spec, dict[str, object]()
        dynamic = spec.node_rank is None
        # Our rendezvous has done the work of c10d's, which would open a second store on a random port.
        if self._placed or (placement.restartable and spec.max_nodes > 1) or (dynamic and placement.one_port):
            changes.update(rdzv_backend="static", node_rank=placement.node_rank)
            changes.update(nnodes=placement.nnodes, nproc_per_node=spec.nproc)
            if flags.setting(self._args, "rdzv_backend", "static") != "static":
                changes.update(rdzv_conf="")
        if changes or placement.store_port != spec.master_port:
            changes.update(rdzv_endpoint=join_address(spec.master_addr, placement.store_port))
        if not placement.store_port and not is_free(flags.STATIC_PORT):
            # Only newer releases of torchrun look for a free port themselves.
            changes.update(master_port=free_port())
        if dynamic and spec.max_nodes > 1 and "rdzv_backend" not in changes:
            # Node 0 of our rendezvous has the port, so it must host the store.
            conf = [flags.setting(self._args, "rdzv_conf"), f"is_host={int(placement.node_rank == 0)}"]
            changes.update(rdzv_conf=",".join(filter(None, conf)))
        if placement.restartable:
            changes.update(max_restarts=0)
        argv = [*self._program, *flags.torchrun_arguments(self._args, **changes), *self.argv]
        return Command(
            argv, {_FRESH_STORES: os.environ.get(_FRESH_STORES, "1")} if self.restarts_itself else {}
        )

    def standby(self, fd: int) -> list[str]:
        return [self._program[0], "-c", _STANDBY, str(fd)]


def installed() -> list[str]:
    """The torchrun of the interpreter that runs rankup."""
    if not importlib.util.find_spec("torch"):
        raise UsageError("torch is not installed: install the build that fits your CUDA, or the torch extra")
    return [sys.executable, "-c", _MAIN]


def from_command(argv: list[str], options_at: int, outer: argparse.Namespace) -> Torchrun:
    """For `rankup run -- torchrun ...`."""
    parser = argparse.ArgumentParser(prog="torchrun", add_help=False)
    flags.add_spec_options(parser)
    flags.add_passing_options(parser)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    args, unknown_flags = parser.parse_known_args(
        argv[options_at:], argparse.Namespace(join_timeout=outer.join_timeout, recover=flags.recovers(outer))
    )
    spec = flags.read_spec(args, args.script[0] if args.script else "")
    return Torchrun(argv[:options_at], args, [*unknown_flags, *args.script], spec)


def as_one_rank(args: argparse.Namespace, script: list[str]) -> list[str]:
    """The command that torchrun would start each rank with."""
    if flags.is_on(args, "no_python"):
        return script
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u"]
    return [*python, "-m", *script] if flags.is_on(args, "module") else [*python, *script]


def require_script(args: argparse.Namespace, script: str) -> None:
    if flags.is_on(args, "no_python"):
        if not shutil.which(script):
            raise UsageError(f"{script}: no such program")
    elif not flags.is_on(args, "module") and not os.path.exists(script):
        raise UsageError(f"{script}: no such script. To run another command, put -- before it.")
