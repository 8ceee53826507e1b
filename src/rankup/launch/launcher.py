"""What `run` needs to know about a launcher."""

from __future__ import annotations

from dataclasses import dataclass, field

from rankup.wire.layout import Layout


@dataclass(frozen=True)
class Placement:
    """What the roll call and the preflight settled for this node."""

    node_rank: int
    first_rank: int
    world_size: int
    # Where this node finds the store, or hosts it. It is the master port unless a repair moved it.
    store_port: int
    # Whether nothing but the master port can be reached.
    one_port: bool = False


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)


class Launcher:
    """Any command, run as it is. An adapter overrides what it knows better."""

    # Whether the command is torchrun, whose children are the ranks and whose own errors are echoes.
    is_torchrun = False
    # Whether to probe torch.distributed before the job.
    uses_torch = True
    # The signals that the command passes on to its ranks, leaving them time to act.
    forwards: frozenset[int] = frozenset()
    # Seconds from a signal to SIGKILL.
    grace = 30.0

    def __init__(self, argv: list[str], layout: Layout) -> None:
        self.argv, self.layout = argv, layout

    def command(self, placement: Placement) -> Command:
        return Command(self.argv)
