"""Everything that rankup changes inside a job's processes, and what is lost if a change cannot be made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from . import distributed, launchers, line, streams, swap, workers
from .hooks import after_import

_C10D = "torch.distributed.distributed_c10d"
_ELASTIC = "torch.distributed.elastic"


class Patch(NamedTuple):
    """`apply` gets `module` once the job has imported it. `loss` is what the user is told if it raises."""

    module: str
    apply: Callable[[Any], None]
    loss: str

    @property
    def key(self) -> str:
        return self.apply.__name__


BACKEND_SWAP = Patch(
    _C10D, swap.swap_backends, "rankup cannot replace the backend in this torch: the script keeps its own."
)
MOVED_STORE = Patch(
    "torch.distributed.rendezvous",
    distributed.follow_moved_store,
    "rankup cannot move the store in this torch: a port that is written in the script stays as it is.",
)
PATCHES = (
    Patch(
        "torch.version",
        distributed.turn_recorder_on,
        "rankup cannot turn the Flight Recorder on in this torch, and may see no collectives.",
    ),
    Patch(
        _C10D,
        distributed.watch_process_groups,
        "rankup cannot follow init_process_group in this torch, and watches only the launcher's own ranks.",
    ),
    BACKEND_SWAP,
    MOVED_STORE,
    Patch(
        "multiprocessing.process",
        launchers.watch_spawned_functions,
        "rankup cannot see the exceptions of spawned ranks in this Python.",
    ),
    Patch(
        f"{_ELASTIC}.multiprocessing.errors",
        launchers.report_exit_statuses,
        "rankup cannot learn the exit statuses of ranks from this torchrun.",
    ),
    Patch(
        f"{_ELASTIC}.agent.server.api",
        launchers.quieten_torchrun,
        "rankup cannot filter this torchrun's log, which may blame ranks that were only stopped.",
    ),
    Patch(
        f"{_ELASTIC}.agent.server.local_elastic_agent",
        launchers.count_restarts,
        "rankup cannot set TORCHELASTIC_RESTART_COUNT through this torchrun: it is 0 after a restart too.",
    ),
    Patch(
        "torch.utils.data._utils.worker",
        workers.answer_in_workers,
        "rankup cannot read the stacks of DataLoader workers in this torch.",
    ),
    Patch("sys", launchers.install_excepthook, "rankup cannot see the exceptions of ranks in this Python."),
    Patch(
        "os",
        launchers.outlive_user_signals,
        "rankup cannot shield the launcher from a SIGUSR1 or SIGUSR2 that is sent to every process.",
    ),
    Patch("os", streams.allow_fsync, "rankup has made the job's output a pipe, on which fsync fails."),
    Patch(
        "os",
        streams.yield_nccl_log,
        "NCCL logs to the run directory, even if the script sets NCCL_DEBUG itself.",
    ),
)


def install() -> None:
    for patch in PATCHES:
        after_import(patch.module, functools.partial(_apply, patch))


def _apply(patch: Patch, module: Any) -> None:
    try:
        patch.apply(module)
    except Exception:  # another release of the module lacks what the patch looks for
        line.report_blind_spot(patch.key, patch.loss)
