"""What `run` needs to know about a launcher."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Literal

from rankup.job.spec import JobSpec


@dataclass(frozen=True)
class Placement:
    """What the rendezvous and the preflight settled for this node."""

    node_rank: int
    # Where this node finds the store, or hosts it. It is the master port unless a repair moved it.
    store_port: int
    # Whether nothing but the master port can be reached.
    one_port: bool = False
    nnodes: int = 1
    # Whether rankup may start the job again, on other nodes too. The launcher then must not.
    restartable: bool = False


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)


class Launcher:
    """A command that starts ranks. An adapter overrides what it knows better."""

    # Unless it is "somewhere", the command ends with the first rank that fails, so rankup need not wait.
    ranks_are: Literal["its children", "itself", "somewhere"] = "somewhere"
    # Whether the command is no rank, even if a scheduler gave it a rank's variables.
    is_agent = False
    # Whether all nodes write to one place, as under srun, where one of them speaks for all.
    shares_output = False
    # Whether to probe torch.distributed before the job, with which interpreter, and on which GPUs.
    uses_torch = True
    python = sys.executable
    gpus = ""
    # The signals that the command passes on to its ranks, leaving them time to act.
    forwards: frozenset[int] = frozenset()
    # Seconds from a signal to SIGKILL.
    grace = 30.0
    # The restarts that its own flags ask for, and whether only it can make them.
    max_restarts = 0
    restarts_itself = False
    # Whether it can be given any node rank, and whether it has a `standby`.
    movable = False
    can_stand_by = False
    # The file that its ranks run, if that is known.
    script = ""
    # Whether it is an inference server, which calls NCCL past torch.
    serves = False
    # After how many seconds without a rank rankup says that it sees none, at the earliest.
    starts_within = 20.0

    def __init__(self, argv: list[str], spec: JobSpec) -> None:
        self.argv, self.spec = argv, spec

    def command(self, placement: Placement) -> Command:
        raise NotImplementedError

    def standby(self, fd: int) -> list[str]:
        """A command that gets ready, and reads a `command`'s words and environment as JSON from `fd`."""
        raise NotImplementedError
