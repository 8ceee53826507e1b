from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import xids
from rankup.causes.advice import Facts, confirm, fix, without_custom_kernels, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.report import Remedy

_RULES = (
    Rule(
        "bad-access",
        "A CUDA kernel accessed memory out of bounds, or failed an assertion.",
        phrases=(
            "illegal memory access",
            "device-side assert triggered",
            "misaligned address",
            "illegal instruction was encountered",
            "CUDA_ERROR_ILLEGAL_",
            "cudaErrorIllegal",
            "cudaErrorAssert",
            "Memory access fault by GPU",
            "hipErrorIllegalAddress",
            "HSA_STATUS_ERROR_MEMORY_APERTURE",
            "invalid program counter",
            "], thread: [",
            "CUDA_ERROR_ASSERT",
        ),
        unless=r"thread: \[(?!.{0,30}Assertion)",
        example="RuntimeError: CUDA error: an illegal memory access was encountered",
        near_miss="Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
    ),
    Rule(
        "launch-failed",
        "A CUDA kernel failed. That is usually the job's own doing; if it always strikes one GPU, "
        "suspect that GPU.",
        phrases=(
            "unspecified launch failure",
            "CUDA_ERROR_LAUNCH_FAILED",
            "HSA_STATUS_ERROR_EXCEPTION",
            "launch timed out and was terminated",
            "invalid configuration argument",
            "too many resources requested for launch",
            "STATUS_EXECUTION_FAILED",
            "function failed to launch on the GPU",
            "CUBLAS_STATUS_INTERNAL_ERROR",
            "CUDNN_STATUS_INTERNAL_ERROR",
            "CUDNN_STATUS_MAPPING_ERROR",
        ),
        weight=Weight.EXCEPTION,
        confidence="likely",
        example="RuntimeError: CUDA error: unspecified launch failure",
        near_miss="For debugging consider passing CUDA_LAUNCH_BLOCKING=1",
    ),
    Rule(
        "application-xid",
        "The driver logged a fault (an Xid) that ends one process and leaves the GPU usable. Most often the "
        "job's own kernel causes it.",
        phrases=("Xid",),
        pattern=xids.RESTART_THE_JOB,
        weight=Weight.SYMPTOM,
        confidence="possible",
        survived_by=Milestone.PROGRESS,
        example="NVRM: Xid (PCI:0000:3b:00): 13, pid=911, Graphics SM Warp Exception: Out Of Range Address",
        near_miss="NVRM: Xid (PCI:0000:3b:00): 79, pid=911, GPU has fallen off the bus.",
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    yield confirm(
        "CUDA reports errors late, often inside NCCL. Run kernels one by one to get the true line.",
        CUDA_LAUNCH_BLOCKING="1",
    )
    yield fix(
        "Fix the kernel's input: most often an index, label or token id beyond a table's size. If it "
        "always strikes the same GPU, test that GPU."
    )
    yield from without_custom_kernels(facts)
    if facts.at_start and facts.shows("NCCL") and not facts.shows("assert"):
        yield workaround(
            "If it strikes in the first collective, upgrade NCCL for this GPU, or try without P2P.",
            NCCL_P2P_DISABLE="1",
            cost="traffic goes through host memory",
        )
    yield workaround(
        "Turn custom and fused kernels off, or skip the batch that fails.", cost="speed, or some data"
    )


CAUSE = Cause(
    id=CauseId.CUDA_ERROR,
    title="One of the job's CUDA kernels failed",
    about="A kernel read or wrote out of bounds, or hit an assertion. Every later CUDA call in the process "
    "fails too, so the error often surfaces in NCCL or its watchdog, which are innocent.",
    advise=_advise,
    rules=_RULES,
)
