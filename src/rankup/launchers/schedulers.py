"""Where srun, mpirun or a Kubernetes operator has placed this process, from their variables."""

from __future__ import annotations

import os
import re
import zlib
from dataclasses import dataclass

from rankup.errors import UsageError
from rankup.launchers.flags import STATIC_PORT, whole_number

# Slurm numbers its batch, extern and interactive steps down from 2**32.
_FIRST_SPECIAL_STEP = 2**32 - 16
# For each MPI: the rank, the size, the local rank and the local size.
_MPI_VARIABLES = (
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Task:
    """One of the `count` copies of a command that a scheduler started."""

    scheduler: str
    index: int
    count: int
    local_index: int = 0
    local_count: int = 1
    # Empty where the scheduler does not say.
    first_host: str = ""
    job_id: str = ""
    # How many GPUs the scheduler set aside for each task, if it did.
    own_gpus: int = 0

    @property
    def joins_output(self) -> bool:
        return self.scheduler != "Kubernetes"

    @property
    def port(self) -> int:
        """The same on every task, and unlikely to be another job's. It is below the kernel's own range."""
        return 10000 + zlib.crc32(self.job_id.encode()) % 10000 if self.job_id else STATIC_PORT


def find_task() -> Task | None:
    # mpirun comes first: inside a Slurm job its ranks inherit the variables of the daemon's step.
    return _mpi_task() or _slurm_task() or _pod()


def _mpi_task() -> Task | None:
    env = os.environ
    names = next((names for names in _MPI_VARIABLES if all(name in env for name in names)), None)
    if names is None:
        return None
    index, count, local_index, local_count = map(_number, names)
    # Open MPI up to 4 names the host of mpirun, which is rank 0's unless told otherwise.
    head = re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", ""))
    allocated = first_host(env.get("SLURM_JOB_NODELIST", ""))
    host = "127.0.0.1" if local_count == count else allocated or (head[1] if head else "")
    job_id = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid", "")
    return Task("mpirun", index, count, local_index, local_count, host, job_id)


def _slurm_task() -> Task | None:
    env = os.environ
    # A batch script and an interactive shell have Slurm's variables too, and start one job by hand.
    by_hand = "SLURM_PTY_PORT" in env or _number("SLURM_STEP_ID") >= _FIRST_SPECIAL_STEP
    if "SLURM_STEP_NUM_TASKS" not in env or by_hand:
        return None
    # As in "8(x3),2".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    per_node = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))] or [1]
    # As in "2" or "a100:1,v100:1".
    gpus = re.findall(r"(?:^|[:,])(\d+)(?=,|$)", env.get("SLURM_GPUS_PER_TASK", ""))
    return Task(
        "srun",
        _number("SLURM_PROCID"),
        _number("SLURM_STEP_NUM_TASKS"),
        _number("SLURM_LOCALID"),
        per_node[min(_number("SLURM_NODEID"), len(per_node) - 1)],
        first_host(env.get("SLURM_STEP_NODELIST", "")),
        f"slurm-{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}",
        sum(map(int, gpus)),
    )


def _pod() -> Task | None:
    """PyTorchJob and KubeDL count pods in RANK and WORLD_SIZE."""
    env = os.environ
    if "LOCAL_RANK" in env or not all(
        name in env for name in ("KUBERNETES_SERVICE_HOST", "RANK", "WORLD_SIZE")
    ):
        return None
    return Task("Kubernetes", _number("RANK"), _number("WORLD_SIZE"))


def first_host(hostlist: str) -> str:
    """The first name of a Slurm list such as `gpu[007-009,012],login`."""
    match = re.match(r"(?:[^,\[]|\[[^\]]*\])*", hostlist)
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", match[0] if match else "")


def master_address(task: Task, address: str) -> str:
    """`address` is what the user gave, if anything."""
    if not (address or task.first_host or task.count == 1):
        raise UsageError(f"{task.scheduler} does not say where rank 0 is: set MASTER_ADDR to its host")
    return address or task.first_host or "127.0.0.1"


def _number(name: str) -> int:
    return whole_number(name, os.environ.get(name, "0"))
