from collections.abc import Iterator

from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "framework-oom",
        "A GPU ran out of memory.",
        phrases=(
            "CUDA out of memory",
            "HIP out of memory",
            "CUDA error: out of memory",
            "HIP error: out of memory",
            "OutOfMemoryError",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "cudaErrorMemoryAllocation",
            "hipErrorOutOfMemory",
            "OOM when allocating tensor",
            "Out of memory error on GPU",
            "RESOURCE_EXHAUSTED: Out of memory",
            "(2) : out of memory",
            "Cuda failure: out of memory",
            "CUDA failure 2: out of memory",
            "Error 2: out of memory",
            "cudaMalloc failed",
            "No available memory for the cache blocks",
            "less than desired GPU memory utilization",
            "KV cache is needed, which is larger than",
            "try to increase --mem-fraction-static",
            "Error: The memory capacity is unbalanced",
            "RESOURCE_EXHAUSTED: Failed to allocate request",
            "cudaMalloc: out of memory",
            "runtime error: out of memory",
            "XPU out of memory",
            "NPU out of memory",
        ),
        unless=r"ray\.exceptions|low on memory|java\.lang|\bexcept |skipping|retry|attempting to recover|"
        "reducing batch|NCCL WARN",
        survived_by=Milestone.PROGRESS,
        example="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a "
        "total capacity of 39.39 GiB",
        near_miss="WARNING: CUDA out of memory in the forward pass, skipping batch",
    ),
    Rule(
        "nccl-oom",
        "NCCL could not allocate GPU memory: the job had left too little.",
        phrases=(
            "'out of memory'",
            "Failed to CUDA calloc",
            "Failed to CUDA malloc",
            "2 out of memory",
            "failed : out of memory",
        ),
        pattern="failure|Failed|error",
        unless=r"alloc\.h:[345]\d\b|Rem Allocator",
        variant="nccl",
        example="gpu1:20:44 [0] include/alloc.h:124 NCCL WARN Cuda failure 2 'out of memory'",
        near_miss="gpu1:20:44 [0] NCCL INFO include/alloc.h:124 Cuda Alloc Size 2097152 pointer "
        "0x7f1e00000000",
    ),
    Rule(
        "library-alloc",
        "cuBLAS or cuDNN could not start, most often for lack of GPU memory.",
        phrases=(
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUDNN_STATUS_NOT_INITIALIZED",
            "Unable to find a valid cuDNN algorithm",
        ),
        weight=Weight.SYMPTOM,
        confidence="possible",
        example="RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        near_miss="cublasCreate returned CUBLAS_STATUS_SUCCESS",
    ),
    Rule(
        "remote-allocator",
        "NCCL could not allocate GPU memory for a peer. (In 2.8 to 2.11, a stray connection to its port "
        "asks for that too.)",
        phrases=("'out of memory'",),
        pattern=r"alloc\.h:[345]\d\b|Rem Allocator",
        variant="nccl",
        survived_by=Milestone.PROGRESS,
        example="gpu1:20:44 [0] include/alloc.h:48 NCCL WARN Cuda failure 'out of memory'",
        near_miss="gpu1:20:44 [0] include/alloc.h:124 NCCL WARN Cuda failure 'out of memory'",
    ),
)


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
    rules=_RULES,
    explains=("host-oom",),
)
