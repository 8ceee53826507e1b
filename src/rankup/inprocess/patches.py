"""Everything that rankup changes inside a job's processes, and what is lost if a change cannot be made."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from . import channel
from .hooks import after_import
from .libraries import (
    accelerate,
    deepspeed,
    lightning,
    nccl,
    python,
    pytorch,
    ray,
    safetensors,
    sglang,
    torchrun,
    transformers,
    vllm,
)

_C10D = "torch.distributed.distributed_c10d"
_ELASTIC = "torch.distributed.elastic"
_UNGUARDED = "and cannot keep a restart from overwriting what it has saved."
_STAYS_TORN = "so a torn checkpoint stays where it is."
_NO_STEPS = "and judges by stacks alone whether it gets on."
_OWN_RESUME = "so the script must resume by itself, and nothing is saved at a fault."


class Patch(NamedTuple):
    """`apply` gets `module` once the job has imported it. `loss` is what the user is told if it raises."""

    module: str
    apply: Callable[[Any], None]
    loss: str

    @property
    def key(self) -> str:
        return self.apply.__name__


BACKEND_SWAP = Patch(
    _C10D, pytorch.swap_backends, "rankup cannot replace the backend in this torch: the script keeps its own."
)
MOVED_STORE = Patch(
    "torch.distributed.rendezvous",
    pytorch.follow_moved_store,
    "rankup cannot move the store in this torch: a port that is written in the script stays as it is.",
)
# Of two patches of one function, the later one runs first.
PATCHES = (
    Patch("sys", python.install_excepthook, "rankup cannot see the exceptions of ranks in this Python."),
    Patch(
        "multiprocessing.process",
        python.watch_spawned_functions,
        "rankup cannot see the exceptions of spawned ranks in this Python.",
    ),
    Patch(
        "multiprocessing.popen_fork",
        python.report_exit_statuses,
        "rankup cannot learn the exit statuses of spawned ranks in this Python.",
    ),
    Patch(
        "signal",
        python.outlive_user_signals,
        "rankup cannot shield the launcher from a SIGUSR1 or SIGUSR2 that is sent to every process.",
    ),
    Patch(
        "_signal",
        python.notice_signal_handlers,
        "rankup cannot tell at once when the script takes over the signal that asks for a rank's stack.",
    ),
    Patch(
        "os", python.let_saves_finish, "rankup cannot keep the launcher from ending a rank that is saving."
    ),
    Patch("os", python.notice_secrets, "rankup cannot mask the secrets that the script sets itself."),
    Patch("os", python.allow_fsync, "rankup has made the job's output a pipe, on which fsync fails."),
    Patch(
        "os",
        nccl.yield_nccl_log,
        "NCCL logs to the run directory, even if the script sets NCCL_DEBUG itself.",
    ),
    Patch(
        "torch.version",
        pytorch.turn_recorder_on,
        "rankup cannot turn the Flight Recorder on in this torch, and may see no collectives.",
    ),
    Patch(
        "torch",
        pytorch.import_nothing_for_dumps,
        "Reading the Flight Recorder may make this torch import its compiler.",
    ),
    BACKEND_SWAP,
    Patch(
        _C10D,
        pytorch.watch_process_groups,
        "rankup cannot follow init_process_group in this torch, and watches only the launcher's own ranks.",
    ),
    Patch(
        _C10D,
        pytorch.notice_longer_timeouts,
        "rankup cannot see when this torch's compiler extends a timeout, and goes by the group's own.",
    ),
    MOVED_STORE,
    Patch(
        "torch.utils.data._utils.worker",
        pytorch.answer_in_workers,
        "rankup cannot read the stacks of DataLoader workers in this torch.",
    ),
    Patch(
        "torch.optim.optimizer",
        pytorch.watch_optimizers,
        "rankup cannot follow the optimizers of this torch, and cannot tell what a restart resumes.",
    ),
    Patch("torch.serialization", pytorch.watch_save, f"rankup cannot follow this torch.save, {_UNGUARDED}"),
    Patch(
        "safetensors.torch",
        safetensors.watch_save_file,
        f"rankup cannot follow this safetensors, {_UNGUARDED}",
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict_saver",
        pytorch.watch_distributed_save,
        f"rankup cannot follow this torch.distributed.checkpoint, {_STAYS_TORN}",
    ),
    Patch(
        "accelerate.accelerator",
        accelerate.watch_save_state,
        f"rankup cannot follow this Accelerate, {_STAYS_TORN}",
    ),
    Patch(
        "deepspeed.runtime.engine",
        deepspeed.watch_save_checkpoint,
        f"rankup cannot follow this DeepSpeed, {_STAYS_TORN}",
    ),
    Patch(
        "torch.nn.parallel.distributed",
        pytorch.note_replicas,
        "rankup cannot follow DistributedDataParallel in this torch, so no survivor saves after a fault.",
    ),
    Patch(
        "transformers.trainer",
        transformers.lead_trainer,
        f"rankup does not know this transformers, {_OWN_RESUME}",
    ),
    *(
        Patch(
            f"{package}.trainer.trainer",
            lightning.lead_fit,
            f"rankup does not know this Lightning, {_OWN_RESUME}",
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    Patch(
        "vllm.v1.executor.multiproc_executor",
        vllm.watch_workers,
        f"rankup does not know this vLLM, {_NO_STEPS}",
    ),
    Patch("vllm.v1.engine.core", vllm.watch_engine, f"rankup does not know this vLLM's engine, {_NO_STEPS}"),
    Patch(
        "vllm.v1.engine.async_llm",
        vllm.notice_dead_engine,
        "rankup does not know this vLLM's front end, and may take its end after a failure for a clean one.",
    ),
    Patch(
        "sglang.srt.managers.scheduler",
        sglang.watch_schedulers,
        f"rankup does not know this SGLang, {_NO_STEPS}",
    ),
    Patch("ray", ray.reach_workers, "rankup does not know this Ray, and cannot reach a cluster's workers."),
    Patch(
        "ray.train.v2._internal.execution.worker_group.thread_runner",
        ray.watch_training_function,
        "rankup does not know this Ray Train, and sees its workers' exceptions only in the driver's output.",
    ),
    Patch(
        f"{_ELASTIC}.multiprocessing.errors",
        torchrun.report_exit_statuses,
        "rankup cannot learn the exit statuses of ranks from this torchrun.",
    ),
    Patch(
        f"{_ELASTIC}.agent.server.api",
        torchrun.quieten_torchrun,
        "rankup cannot filter this torchrun's log, which may blame ranks that were only stopped.",
    ),
    Patch(
        "torch.multiprocessing.spawn",
        torchrun.quieten_spawn,
        "rankup cannot filter the log of this torch's spawn, which may blame ranks that were only stopped.",
    ),
    Patch(
        f"{_ELASTIC}.agent.server.local_elastic_agent",
        torchrun.count_restarts,
        "rankup cannot set TORCHELASTIC_RESTART_COUNT through this torchrun: it is 0 after a restart too.",
    ),
)


def install() -> None:
    for patch in PATCHES:
        after_import(patch.module, functools.partial(_apply, patch))


def _apply(patch: Patch, module: Any) -> None:
    try:
        patch.apply(module)
    except Exception:  # another release of the module lacks what the patch looks for
        channel.report_blind_spot(patch.key, patch.loss)
