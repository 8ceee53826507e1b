from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause
from rankup.report import Remedy


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "nccl":
        yield fix(
            "Leave room for NCCL, which allocates outside PyTorch's cache: lower the memory fraction, or "
            "run one collective before the model loads."
        )
    yield fix(
        "Need less: a smaller batch with gradient accumulation, activation checkpointing, or sharding. Check "
        "that each rank uses its own GPU, and loads checkpoints with map_location='cpu'."
    )
    yield workaround(
        "If much is reserved but unallocated, let the allocator grow its segments.",
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        cost="little",
    )
    yield confirm("Look for other processes on the GPU.", command="nvidia-smi")


CAUSE = Cause(
    id="gpu-oom",
    title="A GPU ran out of memory",
    about="An allocation on the GPU failed, in the job's own code or inside NCCL. The other ranks then see "
    "closed connections or a timeout.",
    advise=_advise,
)
