"""A script that srun or mpirun started once for each rank: it only lacks torch's variables."""

from __future__ import annotations

import os

from rankup.job.spec import JobSpec
from rankup.launchers import words
from rankup.launchers.launcher import Command, Launcher, Placement
from rankup.launchers.schedulers import Task


class ScheduledRank(Launcher):
    ranks_are = "itself"
    shares_output = True

    def __init__(self, argv: list[str], spec: JobSpec, task: Task) -> None:
        super().__init__(argv, spec)
        self._task = task
        self.uses_torch, self.python = words.may_use_torch(argv), words.interpreter(argv[0])

    def command(self, placement: Placement) -> Command:
        task = self._task
        missing = {
            "RANK": task.index,
            "WORLD_SIZE": task.count,
            "LOCAL_RANK": self.spec.first_local_rank,
            "LOCAL_WORLD_SIZE": task.local_count,
        }
        env = {name: os.environ.get(name, str(value)) for name, value in missing.items()}
        return Command(self.argv, {**env, **master_variables(self.spec, placement)})


def master_variables(spec: JobSpec, placement: Placement) -> dict[str, str]:
    return {"MASTER_ADDR": spec.master_addr, "MASTER_PORT": str(placement.store_port)}
