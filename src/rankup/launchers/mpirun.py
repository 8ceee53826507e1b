"""`mpirun` and `srun`, which start the ranks themselves.

On one host mpirun's ranks are its children, and are watched like torchrun's. Ranks on other hosts, and
all of srun's, are out of reach, so rankup goes inside the command: `mpirun ... rankup run -- PROGRAM`.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

from rankup.control.port import free_port
from rankup.errors import UsageError
from rankup.job.spec import JobSpec
from rankup.launchers import words
from rankup.launchers.launcher import Command, Launcher, Placement

NAMES = ("mpirun", "mpiexec", "orterun", "prterun")
_TWO_VALUES = {"mca", "gmca", "omca", "pmixmca", "prtemca", "genv", "env"}
# An option's value is otherwise told from the program by not being one. These may well be.
_ONE_VALUE = {
    "mpirun": "H host hosts hostfile machinefile f x wd wdir prefix path bind-to map-by rank-by launcher",
    "srun": "J job-name p partition A account q qos o output e error w nodelist x exclude C constraint "
    "D chdir prolog epilog task-prolog task-epilog cpu-bind mpi",
}
_HOST_OPTIONS = ("H", "host", "hosts")
_HOSTFILE_OPTIONS = ("hostfile", "machinefile", "f")


class Mpirun(Launcher):
    ranks_are = "its children"

    def __init__(self, argv: list[str], spec: JobSpec) -> None:
        options, program_at = _split(argv)
        count = next(
            (options[name] for name in ("n", "np", "c", "N") if options.get(name, "").isdecimal()), "1"
        )
        super().__init__(argv, replace(spec, nproc=max(int(count), 1)))
        self.uses_torch = words.may_use_torch(argv[program_at:])
        self.python = words.interpreter(argv[program_at])

    def command(self, placement: Placement) -> Command:
        # RANK and the like differ from rank to rank, so rankup sets them inside each.
        missing = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return Command(self.argv, {name: os.environ.get(name, value) for name, value in missing.items()})


def with_rankup_inside(argv: list[str], own_options: list[str]) -> list[str] | None:
    """The command with `rankup run` before its program, or None if it can be watched from here."""
    name = _launcher_name(argv)
    if name not in (*NAMES, "srun"):
        return None
    options, program_at = _split(argv)
    if name != "srun" and not _leaves_this_host(options):
        return None
    if ":" in argv:
        raise UsageError("with several programs, put `rankup run --` before each of them yourself")
    inside = [sys.executable, "-m", "rankup", "run", *own_options, "--"]
    return [*argv[:program_at], *inside, *argv[program_at:]]


def is_mpirun(argv: list[str]) -> bool:
    return _launcher_name(argv) in NAMES


def _launcher_name(argv: list[str]) -> str:
    # Debian has mpirun.openmpi, MPICH has mpiexec.hydra.
    return os.path.basename(argv[0]).partition(".")[0]


def _split(argv: list[str]) -> tuple[dict[str, str], int]:
    """The launcher's options, and where its program is."""
    takes_value = _ONE_VALUE["srun" if _launcher_name(argv) == "srun" else "mpirun"].split()
    options, name, owed = {}, "", 0
    for index, word in enumerate(argv[1:], 1):
        if owed:
            options[name], owed = word, owed - 1
        elif word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            options[name] = value
            owed = 0 if equals else 2 if name in _TWO_VALUES else int(name in takes_value)
        elif shutil.which(word) or shutil.which(f"./{word}"):
            return options, index
        else:
            options[name] = word
    raise UsageError(f"found no program to run in the arguments of {argv[0]}")


def _leaves_this_host(options: dict[str, str]) -> bool:
    hosts = [host for name in _HOST_OPTIONS for host in options.get(name, "").split(",")]
    for path in filter(None, map(options.get, _HOSTFILE_OPTIONS)):
        try:
            hosts += re.findall(r"^\s*([^\s#]+)", Path(path).read_text(errors="replace"), re.MULTILINE)
        except OSError as error:
            raise UsageError(f"cannot read the hostfile {path}: {error.strerror}") from None
    here = {"", "localhost", "127.0.0.1", socket.gethostname()}
    allocated = os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"
    return allocated or any(host.partition(":")[0] not in here for host in hosts)
