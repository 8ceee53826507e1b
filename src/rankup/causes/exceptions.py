"""What an exception's own words say about its cure."""

from __future__ import annotations

import re

from rankup.causes.advice import Facts, fix
from rankup.report import Remedy

# Kinds of exception that distributed jobs and inference engines often meet. The first that fits counts.
_KINDS = (
    (
        "trust_remote_code",
        "If you trust the model's own code, allow it: trust_remote_code=True, or --trust-remote-code.",
    ),
    (
        "does not recognize this architecture|architectures .* are not supported",
        "The model is newer than the library. Upgrade transformers, and the engine if there is one.",
    ),
    (
        r"GatedRepo|gated repo|40[13] Client Error.*huggingface",
        "Get access to the model on Hugging Face, and give every node its token in HF_TOKEN.",
    ),
    (
        "Repo id must|not a local folder|RepositoryNotFound",
        "No such model directory is on this node, so its path was taken for a name on Hugging Face. Correct "
        "the path, or mount it.",
    ),
    (
        r"huggingface\.co.*(?:timed out|Max retries)|connect to '?https://huggingface|429 Client Error",
        "Download the model and the data before the job, and run it with HF_HUB_OFFLINE=1.",
    ),
    (
        "divisible by (?:the )?(?:tensor.parallel|tp)|not divisible by|must be divisible by",
        "Choose parallel sizes that divide what is split: the attention heads, the experts, the layers and "
        "the batch.",
    ),
    (
        "ptxas|PTX codegen",
        "Triton's own ptxas may be older than this GPU. Set TRITON_PTXAS_PATH to that of a current CUDA "
        "toolkit, or upgrade Triton.",
    ),
    (
        r"Error building extension|[Nn]inja|\bnvcc\b|CUDA_HOME|Python\.h|find C compiler|'\S*/g(?:cc|\+\+)'",
        "Kernels are compiled as the job starts, and that failed. Give every node a compiler, Python's "
        "headers and a toolkit of torch.version.cuda in CUDA_HOME, and clear the cache of the failed build.",
    ),
    (
        r"cannot open shared object file|version `GLIBC|undefined symbol",
        "A system library is missing or too old. Install it on every node, or into the container, and put "
        "its directory in LD_LIBRARY_PATH.",
    ),
    (
        r"(?:FileNotFoundError|Stale file handle|JSONDecodeError).*(?:triton|torchinductor|compile_cache)",
        "The ranks race in one cache of compiled kernels. Put TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR "
        "on each node's own disk.",
    ),
    (
        "FileNotFoundError|No such file or directory",
        "If the path is right, every rank must see it. Put the data, and caches that rank 0 builds, on a "
        "shared file system or copy them to each node, and wait at a barrier before reading.",
    ),
    (
        "FileExistsError|Directory not empty",
        "The ranks race to write one path. Let one write it while the others wait at a barrier, or pass "
        "exist_ok=True.",
    ),
    (
        r"PermissionError|Read-only file system",
        "Let the job's user write there, or point it elsewhere. Caches go under HOME, HF_HOME and "
        "XDG_CACHE_HOME.",
    ),
    (
        "expandable.segments",
        "Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF: this feature "
        "cannot work with it.",
    ),
    (
        "on the same device|device_map",
        "Put each rank's model and batches on cuda:LOCAL_RANK alone. device_map='auto' spreads a model over"
        " all GPUs, and does not go with data parallelism.",
    ),
    (
        "Parallel' object has no attribute",
        "Reach the wrapped model's own attributes through model.module.",
    ),
    (
        r'key\(s\) in state_dict: "module\.',
        "The checkpoint's keys have DDP's prefix. Save and load model.module's state_dict.",
    ),
    (
        "Weights only load failed",
        "From 2.6, torch.load takes only tensors. If you trust the file, pass weights_only=False.",
    ),
    (
        r"in (?:loading )?state_dict|size mismatch for|load weights? (?:of|\()|weights were not initialized"
        r"|no module or parameter named|KeyError: '[\w.]*(?:layers\.\d|weight)",
        "The weights do not fit the model that was built for them. Make its configuration, with its "
        "quantization_config, agree with theirs, or use a release that knows their format.",
    ),
    (
        "Error in memory profiling",
        "Another process changed its use of the GPU while the engine measured it. Start them one after the "
        "other.",
    ),
    (
        "(?:longer|larger|greater) than.{0,30}max|exceed(?:s|ed).{0,30}max.{0,12}len|maximum context length",
        "Raise the limit on the length that the error names, or truncate or drop the longer inputs.",
    ),
    (
        "modified by an inplace operation",
        "With several forward passes before one backward, give DDP broadcast_buffers=False, or use "
        "SyncBatchNorm.",
    ),
    (
        "re-initialize CUDA in forked",
        "Start processes with the 'spawn' method, or touch CUDA only after the fork.",
    ),
    (
        "Can't pickle|cannot pickle|bootstrapping phase",
        "Spawned processes import the script again and get their arguments by pickle. Define functions at "
        "its top level, and guard it with if __name__ == '__main__'.",
    ),
    (
        "unscale FP16 gradients",
        "Keep the trained parameters in fp32 under fp16 autocast, or train in bf16.",
    ),
    (
        "same dtype|expected scalar type|and (?:weight|bias) type",
        "Cast the model and its inputs to one dtype, or run them under autocast.",
    ),
    (
        "does not require grad and does not have",
        "With frozen inputs, checkpoint with use_reentrant=False.",
    ),
    (
        "can't start new thread|pthread_create|BlockingIOError.*Resource temporarily",
        "The job has reached a limit on threads: ulimit -u, or the container's on processes. Raise it, or "
        "set OMP_NUM_THREADS=1 and use fewer workers.",
    ),
    (
        "probability tensor contains",
        "The model's output is NaN. Use bf16 in place of fp16. If it happens only across GPUs, copies "
        "between them may be corrupt: rankup check tests that.",
    ),
    (
        r"omegaconf\.errors|hydra\.errors|unrecognized arguments",
        "The configuration or the command names something that this release of the program lacks. Correct "
        "it, or use the release that it was written for.",
    ),
    (
        r"(?:requir|need)\w*\b.{0,60}(?:>= ?\d|or (?:newer|later|higher|above))|too old|incompatible version",
        "Install the versions that the error asks for: upgrade that package, or CUDA, on every node.",
    ),
    (
        "ModuleNotFoundError|No module named",
        "Install the module on every node, in the environment whose Python the launcher starts.",
    ),
    (
        "cannot import name|unexpected keyword argument|module '.*' has no attribute",
        "Two packages do not fit each other. Install the versions that the project asks for, on every node.",
    ),
)

_REQUEST = re.compile(
    r"\b(?:[Pp]lease|[Yy]ou (?:can|must|should|need to)|[Mm]ake sure)\b"
    r"|(?:^|[,;] )(?i:try|consider|either|set|use|pass|install|increase|decrease|reduce|disable|enable"
    r"|upgrade|specify|remove|add|run|call|change) "
)
# These ask only for more evidence.
_NO_CURE = re.compile(
    r"(?i)report|an issue|a bug|\blogs?\b|details|information|debug|stack ?trace|contact|refer to|\bsee\b"
)
_LONGEST_REQUEST = 300
_UNSUPPORTED = (
    r"not (?:yet )?(?:supported|implemented|compatible)|(?:not|n't) (?:currently )?support|unsupported"
    r"|NotImplemented|only support|is deprecated|set to True"
)


def cures(facts: Facts) -> list[Remedy]:
    """What cures its kind, and what its authors say in it."""
    known = [fix(advice) for pattern, advice in _KINDS if re.search(pattern, facts.message, re.IGNORECASE)]
    sentences = re.split(
        r"(?<=[.!?])(?:',)? +|\n", re.sub(r"(?m)^\S*(?:Error|Exception): ", "", facts.message)
    )
    asked = [each for each in sentences if _REQUEST.search(each) and not _NO_CURE.search(each)]
    return [*known[:1], *(fix(f"The error itself says: {each[:_LONGEST_REQUEST]}") for each in asked[:1])]


def without_the_option(facts: Facts) -> list[Remedy]:
    """For a program that refuses what it was asked for."""
    remedy = fix("Turn off or replace the option that the error names, or upgrade to a release that has it.")
    return [remedy] if re.search(_UNSUPPORTED, facts.message, re.IGNORECASE) else []
