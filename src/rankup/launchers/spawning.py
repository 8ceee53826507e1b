"""Any other command, such as a script that spawns its own ranks."""

from __future__ import annotations

import argparse
import os
import re
from dataclasses import replace

from rankup.host import gpus
from rankup.job.spec import JobSpec, split_address
from rankup.launchers import flags, words
from rankup.launchers.launcher import Command, Launcher, Placement
from rankup.launchers.spec import find_spec, scheduled_task
from rankup.launchers.task import master_variables

_TCP_ADDRESS = re.compile(r"tcp://(\S+:\d+)(?:$|[/?])")


class SpawningCommand(Launcher):
    def __init__(self, args: argparse.Namespace, argv: list[str]) -> None:
        self._told_by_flags = flags.places_nodes(args)
        spec, self.movable = find_spec(args), self._told_by_flags
        if not (self._told_by_flags or scheduled_task(args)):
            written = _from_arguments(spec, argv)
            spec = written or _from_variables(spec) or spec
            self.movable = not written
        if not flags.setting(args, "nproc_per_node"):
            asked = words.option(argv, "ngpu", "nprocs", "devices")
            spec = replace(spec, nproc=max(int(asked) if asked.isdecimal() else gpus.visible_count(), 1))
        super().__init__(argv, spec)
        self.uses_torch, self.python = words.may_use_torch(argv), words.interpreter(argv[0])

    def command(self, placement: Placement) -> Command:
        spec, env = self.spec, dict[str, str]()
        if spec.master_port and (self._told_by_flags or (placement.restartable and self.movable)):
            # As Lightning and LLaMA-Factory read them.
            env = {"NNODES": str(placement.nnodes), "NODE_RANK": str(placement.node_rank)}
        if env or placement.store_port != spec.master_port:
            env.update(master_variables(spec, placement))
        return Command(self.argv, env)


def _from_arguments(spec: JobSpec, argv: list[str]) -> JobSpec | None:
    """The flags of PyTorch's ImageNet example and of ESPnet, in which a rank is a node."""
    url = next(filter(None, map(_TCP_ADDRESS.search, argv)), None)
    host, port = words.option(argv, "dist_master_addr"), words.option(argv, "dist_master_port")
    if url:
        host, number = split_address(url[1], 0)
        port = str(number)
    size, rank = words.option(argv, "world_size", "dist_world_size"), words.option(argv, "rank", "dist_rank")
    # With less than all of these, the store may be another command's, and no stranger on the port.
    if not (host and port.isdecimal() and size.isdecimal() and rank.isdecimal()):
        return None
    return replace(spec, nnodes=int(size), node_rank=int(rank), master_addr=host, master_port=int(port))


def _from_variables(spec: JobSpec) -> JobSpec | None:
    env = os.environ
    if not all(env.get(name) for name in ("NNODES", "NODE_RANK", "MASTER_ADDR")):
        return None
    return replace(
        spec,
        nnodes=flags.whole_number("NNODES", env["NNODES"]),
        node_rank=flags.whole_number("NODE_RANK", env["NODE_RANK"]),
        master_addr=env["MASTER_ADDR"],
        master_port=flags.whole_number("MASTER_PORT", env.get("MASTER_PORT", str(flags.STATIC_PORT))),
    )
