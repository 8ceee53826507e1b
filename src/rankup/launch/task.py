"""A script that srun or mpirun started once for each rank: it only lacks torch's variables."""

from __future__ import annotations

import os

from rankup.launch import words
from rankup.launch.launcher import Command, Launcher, Placement
from rankup.launch.schedulers import Task
from rankup.wire.layout import Layout


class ScheduledRank(Launcher):
    ranks_are = "itself"
    shares_output = True

    def __init__(self, argv: list[str], layout: Layout, task: Task) -> None:
        super().__init__(argv, layout)
        self._task = task
        self.uses_torch, self.python = words.may_use_torch(argv), words.interpreter(argv[0])

    def command(self, placement: Placement) -> Command:
        task = self._task
        missing = {
            "RANK": task.index,
            "WORLD_SIZE": task.count,
            "LOCAL_RANK": self.layout.first_local_rank,
            "LOCAL_WORLD_SIZE": task.local_count,
        }
        env = {name: os.environ.get(name, str(value)) for name, value in missing.items()}
        return Command(self.argv, {**env, **master_variables(self.layout, placement)})


def master_variables(layout: Layout, placement: Placement) -> dict[str, str]:
    return {"MASTER_ADDR": layout.master_addr, "MASTER_PORT": str(placement.store_port)}
