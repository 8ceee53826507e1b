from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes import xids
from rankup.causes.advice import Facts, confirm, fix, workaround
from rankup.causes.engines import without_custom_kernels, without_options
from rankup.causes.libraries import another_release_of_it, another_stack, without_the_part
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.releases import another_release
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
            "HSA_STATUS_ERROR_MEMORY_FAULT",
            "HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION",
            "invalid program counter",
            "], thread: [",
            "CUDA_ERROR_ASSERT",
        ),
        unless=r"thread: \[(?!.{0,30}Assertion)",
    ),
    Rule(
        "launch-failed",
        "A CUDA kernel failed. That is usually the job's own doing; if it always happens on one GPU, "
        "suspect that GPU.",
        phrases=(
            "unspecified launch failure",
            "CUDA_ERROR_LAUNCH_FAILED",
            "HSA_STATUS_ERROR_EXCEPTION",
            "launch timed out and was terminated",
            "invalid configuration argument",
            "too many resources requested for launch",
            "STATUS_EXECUTION_FAILED",
            "CUBLAS_STATUS_INTERNAL_ERROR",
            "CUDNN_STATUS_INTERNAL_ERROR",
            "CUDNN_STATUS_MAPPING_ERROR",
        ),
        weight=Weight.EXCEPTION,
        confidence="likely",
    ),
    Rule(
        "call-refused",
        "cuBLAS or cuDNN refused a call: its arguments are wrong, or another release of it has loaded.",
        phrases=("BLAS_STATUS_INVALID_VALUE", "BLAS_STATUS_NOT_SUPPORTED", "CUDNN_STATUS_BAD_PARAM"),
        pattern=r"^\S*Error: ",
        weight=Weight.EXCEPTION,
        confidence="possible",
        variant="refused",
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
    ),
)


def _advise(facts: Facts) -> Iterator[Remedy]:
    if facts.variant == "refused" and not facts.on_amd:
        yield fix(
            "Take other copies of CUDA's libraries out of LD_LIBRARY_PATH, so that PyTorch loads those that "
            "came with it. If it does, look at the call's dtypes and sizes."
        )
    elif facts.says("launch timed out"):
        yield fix("A GPU that drives a display ends long kernels. Stop the display's server, or use another.")
    if facts.engine:
        yield from without_the_part(facts)
        yield from another_release_of_it(facts)
    yield from without_custom_kernels(facts)
    yield from without_options(facts)
    if facts.at_start and facts.shows("NCCL|distributed_c10d") and not facts.shows("assert"):
        yield workaround(
            "If it happens in the first collective, try without P2P.",
            NCCL_P2P_DISABLE="1",
            cost="traffic goes through host memory",
        )
        yield another_release(facts)
    if not facts.engine:
        usual = "an index, label or token id beyond a table's size"
        if facts.says("too many resources"):
            usual = "a block with more threads or registers than this GPU has"
        elif facts.says("invalid configuration"):
            usual = "an empty tensor, or a batch or sequence beyond the kernel's limit"
        bad_input = fix(
            f"Fix the kernel's input: most often {usual}. If it always happens on the same GPU, "
            "test that GPU."
        )
        # PyTorch's own kernels assert on a bad index. A kernel that does not check is more often another's.
        others = another_release_of_it(facts)
        yield from without_the_part(facts)
        in_torch = facts.shows("assert") and not facts.says(r"\.cuh?:\d+: CUDA error")
        yield from (bad_input, *others) if in_torch else (*others, bad_input)
    if not facts.shows("assert"):
        yield another_stack(facts)
    if facts.said and facts.may_serve:
        yield workaround(
            "If it is an inference engine, start it without CUDA graphs (in vLLM, --enforce-eager), without "
            "speculative decoding, or with another attention or MoE backend.",
            cost="speed",
        )
    yield confirm(
        "The error is reported late, often inside NCCL. Run kernels one by one to find the line that fails.",
        **({"AMD_SERIALIZE_KERNEL": "3"} if facts.on_amd else {"CUDA_LAUNCH_BLOCKING": "1"}),
    )
    yield workaround(
        "Turn custom and fused kernels off, or skip the batch that fails.", cost="speed, or some data"
    )


CAUSE = Cause(
    id=CauseId.CUDA_ERROR,
    title="One of the job's CUDA kernels failed",
    about="A kernel read or wrote out of bounds, or hit an assertion. Every later CUDA call in the process "
    "fails too, so the error often surfaces in NCCL or its watchdog, which did not cause it.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: CUDA error: unspecified launch failure",
        "NVRM: Xid (PCI:0000:3b:00): 13, pid=911, name=python",
    ),
)
