"""The shape of a job, as one node was told it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from rankup.errors import UsageError

MOST_NODES = 65536
MOST_RANKS_PER_NODE = 4096


@dataclass(frozen=True)
class JobSpec:
    """A node is one `rankup` process with the `nproc` ranks below it."""

    nnodes: int = 1
    # How many more nodes an elastic job takes: `--nnodes 2:5` is 2 and 3.
    extra_nodes: int = 0
    # None where the rendezvous deals out the ranks.
    node_rank: int | None = 0
    nproc: int = 1
    # Above 0 where a scheduler starts one rankup per rank, so that several share a host's GPUs.
    first_local_rank: int = 0
    master_addr: str = "127.0.0.1"
    # 0 where one node runs alone, on any free port.
    master_port: int = 0
    # Whether this node hosts the store, where `node_rank` does not say. None: if `master_addr` is its own.
    is_host: bool | None = None
    job_id: str = ""
    # Whether `job_id` names one launch of a scheduler, so that no other job has it.
    scheduled: bool = False
    script: str = ""
    join_timeout: float = 900.0
    # Above 0 if later attempts may have fewer nodes than the first must.
    shrinks_to: int = 0
    # Whether this node waits to take a lost one's place, and whether it can run under any node rank.
    spare: bool = False
    movable: bool = True

    def __post_init__(self) -> None:
        if self.extra_nodes < 0 or not 1 <= self.nnodes <= self.max_nodes <= MOST_NODES:
            raise UsageError(f"--nnodes must be N or MIN:MAX, from 1 to {MOST_NODES}")
        if not 0 <= self.shrinks_to <= self.nnodes:
            raise UsageError(f"--nnodes must be N or MIN:MAX, from 1 to {MOST_NODES}")
        if not 1 <= self.nproc <= MOST_RANKS_PER_NODE:
            raise UsageError(f"--nproc-per-node must be from 1 to {MOST_RANKS_PER_NODE}, not {self.nproc}")
        if self.node_rank is not None and not 0 <= self.node_rank < self.max_nodes:
            raise UsageError(
                f"--node-rank is {self.node_rank}, but with --nnodes {self.max_nodes} "
                f"it must be from 0 to {self.max_nodes - 1}"
            )
        if not (self.max_nodes > 1) <= self.master_port <= 65535:
            raise UsageError(f"the master port must be from 1 to 65535, not {self.master_port}")

    @property
    def max_nodes(self) -> int:
        return self.nnodes + self.extra_nodes

    @property
    def endpoint(self) -> str:
        return join_address(self.master_addr, self.master_port)


@dataclass(frozen=True)
class Node:
    """One member of a cluster. `address` is where node 0 saw it come from, and empty for node 0."""

    hostname: str
    address: str = ""
    nproc: int = 1
    first_rank: int = 0
    first_local_rank: int = 0
    # Its own, as it declared them on joining.
    addresses: tuple[str, ...] = ()
    # Whether it waits for a place, and whether it takes only that of a lost node.
    late: bool = False
    spare: bool = False
    # The node rank in its command, and whether it can run under another.
    node_rank: int | None = None
    movable: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.nproc <= MOST_RANKS_PER_NODE:
            raise ValueError("no node has so many ranks")

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.nproc)


def backend_name(text: str) -> str:
    """`text` if it has the form of a torch backend, such as "gloo" or "cpu:gloo,cuda:nccl"."""
    if not re.fullmatch(r"[\w:,-]{1,100}", text, re.ASCII):
        raise ValueError(f"{text!r} is not the name of a backend")
    return text


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str, default_port: int) -> tuple[str, int]:
    """Read `host`, `host:port` or `[v6]:port`."""
    host, colon, port = address.strip().rpartition(":")
    if not colon or port.endswith("]"):
        return address.strip().strip("[]") or "localhost", default_port
    if not port.isdecimal():
        raise UsageError(f"{address!r} is not HOST:PORT: its port is no number")
    return host.strip("[]") or "localhost", int(port)
