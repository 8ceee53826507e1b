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
        "does not recognize this architecture|architectures .* are not supported|Unrecognized config"
        "|Tokenizer class .* does not exist|untagged enum|`rope_scaling` must be",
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
        "Download the model and the data before the job, and run it with HF_HUB_OFFLINE=1. Or give the nodes "
        "a proxy, or a mirror in HF_ENDPOINT.",
    ),
    (
        "deserializing header|HeaderTooLarge|IncompleteBuffer|invalid load key",
        "The file of weights is cut short, or is only a pointer of Git LFS. Download it again.",
    ),
    (
        r"numpy\.dtype size changed|multiarray failed to import|_ARRAY_API|Numpy is not available",
        "A package was built for NumPy 1. Upgrade it, or install 'numpy<2'.",
    ),
    (
        r"operator torchvision::|torchvision' has no attribute|_OpNamespace|No module named '[\w.]+\._C'",
        "A package's compiled operators did not load. Install its build for this torch and GPU, or build it "
        "again, and do not start the job inside its source tree.",
    ),
    (
        "batch related parameters",
        "Make DeepSpeed's train_batch_size the micro batch times the accumulation steps times the ranks, or "
        "leave it out.",
    ),
    (
        "Version mismatch: The cluster",
        "Install the same Ray and Python on the client and on every node, and start the cluster again.",
    ),
    (
        "AF_UNIX path",
        "A socket's path is too long. Point TMPDIR, and RAY_TMPDIR under Ray, at a short one.",
    ),
    (
        "ObjectStoreFull|OutOfDisk",
        "Ray's object store is full. Hold fewer objects at once, or raise object_store_memory, with "
        "/dev/shm, and give it a larger disk to spill to.",
    ),
    (
        r"_PORT\b.*tcp://|int\(\).*'tcp://",
        "Kubernetes sets NAME_PORT for each Service. Rename the Service, or give the pod "
        "enableServiceLinks: false.",
    ),
    (
        r"int\(\).*'(?:GPU|MIG)-",
        "This release takes only numbers in CUDA_VISIBLE_DEVICES. List the GPUs by index, or upgrade it.",
    ),
    (
        "out of resource: shared memory",
        "The Triton kernel was tuned for a GPU with more shared memory. Lower its num_stages or block sizes, "
        "or choose another backend for it.",
    ),
    (
        "miopenStatus(?:Internal|Unknown)|MIOpen.*(?:database|sqlite)",
        "MIOpen's cache fails on a shared or read-only disk. Put MIOPEN_USER_DB_PATH and "
        "MIOPEN_CUSTOM_CACHE_DIR on each node's own.",
    ),
    (
        "valid JAX type|as an abstract array",
        "jit takes and returns only arrays and their containers. Register the class as a pytree, or mark the "
        "argument as static.",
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
        r"Error building extension|ds_opt_adam|[Nn]inja|\bnvcc\b|CUDA_HOME|Python\.h|find C compiler"
        r"|'\S*/g(?:cc|\+\+)'",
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
        r"PermissionError|Permission denied|Read-only file system",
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
        "stack expects each tensor|each element in list of batch",
        "The samples differ in size. Pad or resize them, in the dataset or in a collate_fn.",
    ),
    (
        "more than 1 value per channel",
        "BatchNorm got a batch of one. Pass drop_last=True, or give each GPU a larger batch.",
    ),
)
# These say less than the error's own request.
_BROAD_KINDS = (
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
        r"No module named '?(torch|transformers|vllm|sglang|ray|deepspeed|triton|numpy)\.",
        r"This release of \1 lacks that module. Install the versions that the project asks for, or upgrade "
        "the package that imports it.",
    ),
    (
        "ModuleNotFoundError|No module named",
        "Install the module on every node, in the environment whose Python the launcher starts. If it is "
        "the project's own, put its directory in PYTHONPATH.",
    ),
    (
        r"(?:cannot import name '\w+' from '|module '(?=[\w.]+' has no attribute))(\w+)",
        r"The code was written for another release of \1. Install the versions that the project asks for, "
        "or upgrade the package that uses it.",
    ),
    (
        "cannot import name|unexpected keyword argument|required positional argument",
        "Two packages do not fit each other. Install the versions that the project asks for, on every node.",
    ),
)

_REQUEST = re.compile(
    r"\b(?:[Pp]lease|[Yy]ou (?:can|must|should|need to|have to|may need)|[Mm]ake sure|[Dd]id you mean"
    r"|requires setting|(?:must|should|needs to) be (?:set|enabled|disabled|installed))\b"
    r"|(?:^|[,;] )(?i:try|consider|either|set|use|pass|install|increase|decrease|reduce|disable|enable"
    r"|upgrade|specify|remove|add|run|call|change) "
)
# These ask only for more evidence.
_NO_CURE = re.compile(
    r"(?i)report|an issue|a bug|\blogs?\b|details|information|debug|stack ?trace|contact|refer to|\bsee\b"
    r"|inspect|\bcheck (?:the|your) (?:doc|output|error)"
)
_LONGEST_REQUEST = 300
_UNSUPPORTED = (
    r"not (?:yet )?(?:supported|implemented|compatible)|(?:not|n't) (?:currently )?support|unsupported"
    r"|NotImplemented|only support|is deprecated|set to True"
)


def cures(facts: Facts) -> list[Remedy]:
    """What cures its kind, and what its authors say in it."""
    sentences = re.split(
        r"(?<=[.!?])(?:',)? +|\n", re.sub(r"(?m)^\S*(?:Error|Exception): ", "", facts.message)
    )
    asked = [each for each in sentences if _REQUEST.search(each) and not _NO_CURE.search(each)]
    said = [fix(f"The error itself says: {each[:_LONGEST_REQUEST]}") for each in asked[:1]]
    known = _of_its_kind(_KINDS, facts)
    return [*known, *said] if known else [*said, *_of_its_kind(_BROAD_KINDS, facts)]


def _of_its_kind(kinds: tuple[tuple[str, str], ...], facts: Facts) -> list[Remedy]:
    for pattern, advice in kinds:
        if found := re.search(pattern, facts.message, re.IGNORECASE):
            return [fix(found.expand(advice))]
    return []


def without_the_option(facts: Facts) -> list[Remedy]:
    """For a program that refuses what it was asked for."""
    remedy = fix("Turn off or replace the option that the error names, or upgrade to a release that has it.")
    return [remedy] if re.search(_UNSUPPORTED, facts.message, re.IGNORECASE) else []
