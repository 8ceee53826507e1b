import re
from collections.abc import Iterator

from rankup.cause_id import CauseId
from rankup.causes.advice import ENGINES, Facts, confirm, fix, without_cumem, workaround
from rankup.causes.model import Cause, Milestone, Rule, Weight
from rankup.causes.nccl_patterns import NOT_FATAL
from rankup.report import Remedy

# Before 2.12, the top of alloc.h served a peer's requests. Later failures there carry CUDA's error number.
_FOR_A_PEER = r"alloc\.h:[345]\d NCCL WARN Cuda failure '|Rem Allocator"
_HANDLED = (
    r"\bexcept\b|skipping|retry|attempting to recover|reducing batch|"
    r"will be decreased|NCCL (?:WARN|INFO|ATTN)"
)

_RULES = (
    Rule(
        "framework-oom",
        "A GPU ran out of memory.",
        phrases=(
            "CUDA out of memory",
            "OutOfMemoryError",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "cudaErrorMemoryAllocation",
            "hipErrorOutOfMemory",
            "OOM when allocating tensor",
            "cudaMalloc failed",
            "No available memory for the cache blocks",
            "less than desired GPU memory utilization",
            "on startup is less than",
            "not enough GPU memory available to serve",
            "Not enough GPU memory for hybrid",
            "tokens that can be stored in KV cache",
            "KV cache is needed, which is larger than",
            "try to increase --mem-fraction-static",
            "Error: The memory capacity is unbalanced",
            "OUT_OF_DEVICE_MEMORY",
            "NPU out of memory",
            "out of memory. Tried to allocate",
            "Out of memory error on GPU",
            "memory. Try to lower your batch size",
            "leave no GPU memory for the KV cache",
            "exceeds available Mamba cache",
            "error: 2 (out of memory)",
            "Not enough memory to handle",
            "ggml_vulkan: Device memory allocation of size",
        ),
        unless=rf"{_HANDLED}|ray\.exceptions|RayOutOf|low on memory|java\.lang|out of resource",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "runtime-oom",
        "A GPU ran out of memory.",
        phrases=(": out of memory", "(out of memory)"),
        pattern=r"(?:cuda|\bhip|rocm).{0,200}(?:: |\()out of memory",
        unless=f"{_HANDLED}|CUDA warning",
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "xla-oom",
        "An accelerator ran out of memory.",
        phrases=("RESOURCE_EXHAUSTED: ",),
        pattern="memory|allocat|hbm",  # gRPC has this status too, for quotas and long messages
        unless=_HANDLED,
        survived_by=Milestone.PROGRESS,
    ),
    Rule(
        "out-of-resources",
        "The GPU's runtime ran out of resources, most often of memory.",
        phrases=("_ERROR_OUT_OF_RESOURCES",),  # Intel's and AMD's
        confidence="likely",
        survived_by=Milestone.PROGRESS,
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
        unless=rf"{NOT_FATAL}|{_FOR_A_PEER}|failed transiently",
        variant="nccl",
    ),
    Rule(
        "oom-report-failed",
        "A GPU ran out of memory, and PyTorch failed as it asked NVML who holds it, as it does under MIG.",
        phrases=("NVML_SUCCESS ==",),
        pattern="CUDACachingAllocator",
        confidence="likely",
    ),
    Rule(
        "library-alloc",
        "cuBLAS, cuDNN or cuSOLVER could not start, most often for lack of GPU memory.",
        phrases=(
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUDNN_STATUS_NOT_INITIALIZED",
            "Unable to find a valid cuDNN algorithm",
            "when calling `cusolverDnCreate",
        ),
        weight=Weight.SYMPTOM,
        confidence="possible",
    ),
    Rule(
        "remote-allocator",
        "NCCL could not allocate GPU memory for a peer. In NCCL 2.8 to 2.11, a port scan can also cause this "
        "line.",
        phrases=("'out of memory'",),
        pattern=_FOR_A_PEER,
        variant="nccl",
        survived_by=Milestone.PROGRESS,
    ),
)


_SIZE = r"(\d+(?:\.\d+)?) ([KMG]iB|bytes)"
_GIB = {"GiB": 1.0, "MiB": 2**-10, "KiB": 2**-20, "bytes": 2**-30}
_OWN_GPU = "call torch.cuda.set_device first and load checkpoints with map_location='cpu'."
_FIRST_USE = r"in (?:init_process_group|barrier|set_device|_lazy_init|mem_get_info)\b"
# The traceback tells what took the memory. At these places, a smaller batch does not help.
_BY_PLACE = (
    (r"torch/serialization\.py", "It ran out as a checkpoint loaded. Give torch.load map_location='cpu'."),
    (
        r"in (?:_init_group|initialize_optimizer_states|_multi_tensor_\w+)\b",
        "The optimizer's state does not fit, whatever the batch. Shard it over more GPUs (ZeRO, FSDP), "
        "offload it, or train fewer parameters, as with LoRA.",
    ),
    (
        r"in (?:_apply|from_pretrained)\n",
        "The weights alone do not fit, whatever the batch. Load them in bf16 or quantised, or shard them as "
        "they load (ZeRO-3, FSDP). See that each rank loads onto its own GPU.",
    ),
)
_SGLANGS_WORDS = "unbalanced|lower your batch|Capture cuda graph"
_OVERHEAD_GIB = 3  # a process's context, and NCCL's buffers


def _gib(facts: Facts, *wordings: str) -> float | None:
    """A size from PyTorch's message, which was reworded in 2.1."""
    found = next(filter(None, (re.search(each.format(_SIZE), facts.said) for each in wordings)), None)
    return float(found[1]) * _GIB[found[2]] if found else None


def _memory(facts: Facts) -> tuple[float, float | None]:
    """The GiB that others hold, if that is much; and those that PyTorch has reserved but not used."""
    total = _gib(facts, "total capac[it]+y of {}", "{} total capacity")
    free = _gib(facts, "{} (?:is )?free")
    allocated = _gib(facts, "{} is allocated by", "{} already allocated")
    unused = _gib(facts, "{} is reserved by PyTorch but")
    reserved = _gib(facts, "{} reserved in total")
    if total is None or free is None or allocated is None:
        return 0, None
    unused = unused if reserved is None else reserved - allocated
    others = total - free - allocated - (unused or 0)
    return others if others > max(_OVERHEAD_GIB, total / 5) else 0, unused


def _advise(facts: Facts) -> Iterator[Remedy]:
    others, unused = _memory(facts)
    if others:
        yield fix(
            f"About {others:.0f} GiB of this GPU are not this rank's tensors, so another process holds them. "
            "End it, or use other GPUs."
            + ("" if facts.serves else f" If it is the job's other ranks, {_OWN_GPU}"),
            command=facts.gpu_tools.users,
        )
    elif facts.at_start and not facts.variant and unused is None and facts.shows(_FIRST_USE):
        yield fix(
            "The GPU was full before the job had put anything on it. End the process that holds it, or run "
            "without this GPU or node.",
            command=facts.gpu_tools.users,
        )
    grow = workaround(
        "If much is reserved but unallocated, let the allocator grow its segments.",
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
        cost="little",
    )
    would_fit = unused is not None and unused >= max(0.5, _gib(facts, "Tried to allocate {}") or 0)
    is_fragmented = would_fit and (unused or 0) > _OVERHEAD_GIB and not facts.engine
    if is_fragmented:
        yield grow
    yield from _use_less(facts)
    if facts.says("private pools"):
        yield workaround("CUDA graphs hold memory of their own. Capture fewer, or none.", cost="speed")
    if facts.variant == "nccl":
        yield confirm("Look for other processes on the GPU.", command=facts.gpu_tools.users)
        yield from without_cumem(facts)
        return
    is_torchs = not facts.said or facts.says("(?:CUDA|HIP) out of memory")
    if (unused is None and is_torchs) or (would_fit and not is_fragmented):
        yield grow
    if not others:
        yield confirm("Look for other processes on the GPU.", command=facts.gpu_tools.users)


def _use_less(facts: Facts) -> Iterator[Remedy]:
    in_engine = facts.engine or facts.says(
        f"KV cache|cache blocks|mem-fraction|desired|on startup|dummy requests|{_SGLANGS_WORDS}"
    )
    if in_engine:
        yield from _for_an_engine(facts)
    if facts.variant == "nccl":
        yield fix(
            "Leave room for NCCL, which allocates outside the framework's cache: lower "
            + ("XLA_PYTHON_CLIENT_MEM_FRACTION" if "jax" in facts.frameworks else "the memory fraction")
            + ", or run one collective before the model loads."
        )
    if not in_engine:
        yield from [fix(advice) for place, advice in _BY_PLACE if facts.shows(place)][:1]
    if not (facts.serves or (in_engine and not facts.frameworks)):
        yield fix(
            "Use less GPU memory: a smaller batch with gradient accumulation, shorter sequences, activation "
            "checkpointing, or sharding (FSDP, ZeRO-3, offload). "
            f"So that each rank keeps to its GPU, {_OWN_GPU}"
        )
    if not in_engine and facts.frameworks.intersection(ENGINES):  # beside the trainer, on its GPUs
        yield next(_for_an_engine(facts))
    elif facts.may_serve and not in_engine:
        yield fix(
            "If it is an inference engine, lower the share of the GPU's memory that it takes, or spread the "
            "model over more GPUs."
        )


def _for_an_engine(facts: Facts) -> Iterator[Remedy]:
    """It takes a fixed share of the GPU for its weights and its KV cache."""
    usual = "sglang" if facts.says(_SGLANGS_WORDS) else "vllm"
    flags = ENGINES[facts.engine or next((name for name in ENGINES if name in facts.frameworks), usual)]
    share, length, batch = map(facts.with_value, (flags.share, flags.length, flags.batch))
    spread = workaround(
        "Spread the model over more GPUs (tensor parallelism), or quantise it.", cost="GPUs, or some accuracy"
    )
    # No flag makes the weights smaller, and they load before the cache is sized.
    is_loading = facts.engine and facts.shows(r"in (?:load_model|create_weights|load_weights)\b")
    if is_loading:
        yield spread
    lacks_cache = facts.says("KV cache|cache blocks|increase --mem-fraction|auto-fit")
    if facts.says("Mamba.{0,30} cache|dummy requests|lower your batch|prefill tokens"):
        yield fix(f"The engine's largest batch does not fit. Lower {batch}.")
    if lacks_cache:
        yield fix(f"The KV cache does not fit. Shorten {length}, or raise {share}.")
        if facts.engine != "llama.cpp" and "fp" not in facts.options.get("--kv-cache-dtype", ""):
            yield workaround("Halve the KV cache: --kv-cache-dtype fp8_e4m3.", cost="some accuracy")
        if facts.engine == "vllm":  # it sets aside what its largest batch needs, and the cache gets the rest
            yield workaround("Lower --max-num-batched-tokens.", cost="slower prefill")
    elif facts.says("desired|on startup|unbalanced"):
        yield fix(f"Other processes hold part of the GPU. End them, use other GPUs, or lower {share}.")
        return
    else:
        yield fix(f"Leave more room beside the engine's KV cache: lower {share}, or shorten {length}.")
    if not is_loading:
        fewer = workaround(f"Run smaller batches, with fewer CUDA graphs: lower {batch}.", cost="throughput")
        yield from (spread, fewer) if lacks_cache else (fewer, spread)


CAUSE = Cause(
    id=CauseId.GPU_OOM,
    title="A GPU ran out of memory",
    about="An allocation on the GPU failed, in the job's own code or inside NCCL. The other ranks then see "
    "closed connections or a timeout.",
    advise=_advise,
    rules=_RULES,
    examples=(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total capacity "
        "of 39.39 GiB",
        "RuntimeError: CUDA error: out of memory",
        "gpu1:20:44 [0] include/alloc.h:100 NCCL WARN Cuda failure 2 'out of memory'",
    ),
    explains=(CauseId.HOST_OOM,),
    in_script=True,
    beyond_repair=True,
)
