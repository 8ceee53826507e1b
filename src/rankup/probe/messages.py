"""What the probe is asked to run, and what it reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from rankup.host.libnccl import Library

# A test rank's stages, in order.
Stage = Literal["store", "device", "init", "collective", "done"]
STAGES: tuple[Stage, ...] = ("store", "device", "init", "collective", "done")


@dataclass(frozen=True)
class Runtime:
    """What the job's interpreter really loaded. `built_for_nccl` is the release that torch was built with."""

    python: str = ""
    torch: str = ""
    cuda: str = ""
    other_accelerator: bool = False
    nccl: Library | None = None
    built_for_nccl: str = ""


@dataclass(frozen=True, kw_only=True)
class ProbeTask:
    """One node's part in a test. `number` is the same on every node, and new for each test."""

    number: int
    # The path of a file with a function `run(rank: probe.ProbeRank)`, and what that finds in `rank.argument`.
    program: str
    argument: Any = None
    backend: str
    ranks: tuple[int, ...]
    world_size: int
    # Rank 0 serves the store on its runner's `store_port`. This is where the ranks of this node reach it.
    store: tuple[str, int]
    # Serves the store from a process of its own, so that it outlives rank 0 or does without it.
    separate_store: bool = False
    # None on the CPU.
    first_gpu: int | None = None
    # The ranks whose GPUs do not follow from `first_gpu`.
    gpus: dict[int, int] = field(default_factory=dict)
    # Makes each rank a world of its own.
    alone: bool = False
    # Makes these ranks a world of their own. Others can run beside it, on the same store.
    world: tuple[int, ...] = ()
    # None unsets a variable. `env` is for all ranks, and wins.
    rank_env: dict[int, dict[str, str | None]] = field(default_factory=dict)
    env: dict[str, str | None] = field(default_factory=dict)
    # Pairs of a `resource.RLIMIT_*` and a soft limit.
    limits: tuple[tuple[int, int], ...] = ()
    # Sends NCCL's log to a file of the runner's, wherever the user would have it go.
    capture_nccl_log: bool = False
    # The program reads `rank.orders()`, and reports an `answer` to each.
    takes_orders: bool = False


@dataclass(frozen=True)
class ProbeProgress:
    """A node's ranks: the `stage` of the slowest, and a count that grows while any gets on."""

    stage: Stage
    activity: int = 0
    failed: bool = False
    # NCCL has logged that an RDMA transfer failed. Some releases then hang, and torch waits up to a minute.
    transfer_failed: bool = False


@dataclass(frozen=True)
class ProbeStatus:
    """One rank. `results` are what its program has reported. `signal` is the one that killed it, if any."""

    rank: int
    stage: Stage = "store"
    results: tuple[Any, ...] = ()
    error: str = ""
    signal: int = 0
