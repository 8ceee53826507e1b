"""What a stack shows: a rank that is blocked on other ranks, one that is at work, or neither for sure."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from rankup.job.stacks import Frame

RENDEZVOUS, INIT = "rendezvous", "init"

_C10D = "/torch/distributed/distributed_c10d.py"
_C10D_CALL = re.compile(
    r"_?(all_|barrier|batch_isend|broadcast|coalescing|gather|i?recv|i?send|monitored_barrier|reduce|scatter)"
)
# DDP's constructor calls these collectives from C++.
_DDP_SET_UP = {
    "_verify_param_shape_across_processes",
    "_sync_params_and_buffers",
    "_distributed_broadcast_coalesced",
}
# mpi4py's calls are compiled and leave no frame, so only the calling line shows them.
_MPI_CALL = re.compile(
    r"(?i)(?:comm|world)\w*\.(allreduce|allgather|alltoall|barrier|bcast|gather|reduce|scatter|recv)\w*\("
)
_SYNCHRONIZING = {"synchronize", "_engine_run_backward", "destroy_process_group"}
_NEEDS_THE_GPU = re.compile(r"\.(item|cpu|tolist|synchronize)\(\)")
_DEBUGGER = re.compile(r"/(pdb|bdb|pydevd|debugger)\.py$")


def blocked_in(frames: Sequence[Frame]) -> str:
    """The distributed call that the stack is blocked in, or an empty string."""
    calls = [frame.function for frame in frames if frame.file.endswith(_C10D)]
    if "init_process_group" in calls:
        at_store = any(frame.file.endswith("/distributed/rendezvous.py") for frame in frames)
        return RENDEZVOUS if at_store else INIT
    if "new_group" in calls or "split_group" in calls:
        return "new_group"
    # Our own backend waits in Python, where the others wait in C++.
    depth = next((i for i, frame in enumerate(frames) if "/rankup/backend/" in frame.file), len(frames))
    if not depth:
        return ""
    innermost = frames[depth - 1]
    # Deeper in an object collective, a rank is pickling, and waits for nobody.
    if innermost.file.endswith(_C10D) and _C10D_CALL.match(innermost.function):
        return next(filter(_C10D_CALL.match, calls))
    if innermost.file.endswith("/device_communicators/pynccl_wrapper.py"):
        return innermost.function if innermost.function.startswith("nccl") else ""
    if innermost.function in _DDP_SET_UP:
        return "DistributedDataParallel"
    if depth < len(frames) or ".wait()" in innermost.source or _waits_for_a_tensor(frames):
        return "a send or receive" if "/torch/distributed/pipelining/" in innermost.file else "wait()"
    mpi_call = _MPI_CALL.search(innermost.source)
    return mpi_call[1].lower() if mpi_call else ""


def synchronizes(frames: Sequence[Frame]) -> bool:
    """Whether the stack is at a line that returns only when the rank's collectives have finished."""
    return bool(frames) and (
        frames[-1].function in _SYNCHRONIZING or bool(_NEEDS_THE_GPU.search(frames[-1].source))
    )


def result_awaited(frames: Sequence[Frame]) -> str:
    """For a rank that is known to wait outside any distributed call: what to call that wait."""
    if frames[-1].function == "_engine_run_backward":
        return "the backward pass"
    return "destroy_process_group" if is_shutting_down(frames) else "a call that needs the GPU's results"


def is_blocked(frames: Sequence[Frame]) -> bool:
    return bool(blocked_in(frames)) or synchronizes(frames)


def is_at_work(frames: Sequence[Frame], on_gpu: bool) -> bool:
    """Whether a rank with an unfinished operation is plainly not waiting for it.

    With a GPU nearly any line can wait, for a result or for room in the queue of kernels.
    """
    if not frames or is_blocked(frames):
        return False
    if waits_for_loader(frames) or in_debugger(frames) or "sleep(" in frames[-1].source:
        return True
    return not on_gpu and "/torch/" not in frames[-1].file


def waits_for_loader(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "_try_get_data" for frame in frames)


def in_debugger(frames: Sequence[Frame]) -> bool:
    # The same files also run a whole script under a debugger, from outside its frames.
    prompts = ("interaction", "do_wait_suspend")
    return any(frame.function in prompts and _DEBUGGER.search(frame.file) for frame in frames)


def is_importing(frames: Sequence[Frame]) -> bool:
    return any("importlib._bootstrap" in frame.file for frame in frames)


def is_shutting_down(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "destroy_process_group" for frame in frames)


def _waits_for_a_tensor(frames: Sequence[Frame]) -> bool:
    """A functional collective, as DTensor uses, is waited for below several frames of torch's dispatcher."""
    inner = itertools.takewhile(lambda frame: "/torch/" in frame.file, reversed(frames))
    return any(frame.function == "wait_tensor" for frame in inner)
