"""Many different errors have these words, so an error's own request comes before them."""

KINDS = (
    (
        "(?<!request-)chat.template",
        "The tokenizer has no chat template that fits. Pass one, as with --chat-template, or use the model's "
        "instruction-tuned release.",
    ),
    (
        "divisible by (?:the )?(?:tensor.parallel|tp)"
        "|(?:not|be|be evenly) divisible by(?!.{0,20}generations)|not aligned with the quantized"
        r"|assert .*% ?\S*(?:tp|ep|parallel|world)\S* == 0",
        "Choose a tensor-parallel size, and other parallel sizes, that divide what is split: the attention "
        "heads, the experts, the layers and the batch. Expert parallelism keeps each expert whole.",
    ),
    (
        "FileNotFoundError|No such file or directory|Parent directory .* does not exist",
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
        "tensors to be on the same device|device_map=.?auto"
        r"|\(torch\.cuda\.\w+\) and weight type \(torch\.\w+\)|\(torch\.\w+\) and weight type \(torch\.cuda",
        "Put each rank's model and batches on cuda:LOCAL_RANK alone. device_map='auto' spreads a model over "
        "all GPUs, and does not go with data parallelism.",
    ),
    (
        "(?:(?:longer|larger|greater) than(?! or equal)|exceed(?:s|ed)).{0,30}max.{0,16}len"
        "|longer than.{0,30}max|maximum context length",
        "Raise the limit on the length that the error names, or truncate or drop the longer inputs.",
    ),
    (
        "same dtype|expected scalar type|and (?:weight|bias) type|dtypes match|dtype mismatch",
        "Cast the model and its inputs to one dtype, or run them under autocast.",
    ),
    (
        r"omegaconf\.errors|hydra\.errors|unrecognized arguments|invalid choice"
        "|not used by the HfArgumentParser",
        "The configuration or the command names something that this release of the program lacks. Correct "
        "it, or use the release that it was written for.",
    ),
    (
        r"(?:requir|need)\w*\b(?!.{0,20}\bsm[\W_]{0,3}\d).{0,60}(?:>= ?\d|or (?:newer|later|higher|above))"
        r"|too old|incompatible version|upgrade \w+ to at least",
        "Install the versions that the error asks for: upgrade that package, or CUDA, on every node.",
    ),
    (
        r"No module named '?(\w+)\.\w",
        r"This release of \1 lacks that module, or a directory of that name hides it. Install the versions "
        "that the project asks for, or upgrade the package that imports it.",
    ),
    (
        r"No module named '?([\w.]+)",
        r"Install the package of \1 on every node, in the environment whose Python the launcher starts. If "
        "it is the project's own, put its directory in PYTHONPATH.",
    ),
    (
        "(?:not|n't) (?:be |been )?installed|PackageNotFoundError"
        r"|ImportError: .{0,80} requires (?:the )?`?[\w-]+`?(?:$|\.| library| package)",
        "Install the package that the error names, on every node.",
    ),
    (
        r"(?:cannot import name '\w+' from '|module '(?=[\w.]+' has no attribute))(\w+)",
        r"The code was written for another release of \1. Install the versions that the project asks for, "
        "or upgrade the package that uses it.",
    ),
    (
        r"cannot import name|unexpected keyword argument|takes \d+ positional|multiple values for"
        r"|(?<!(?:Error|ption|ailed)\.__init__\(\) missing \d )required positional argument",
        "The caller was written for another release of what it calls. Install the versions that the project "
        "asks for, or update the caller.",
    ),
    (
        "failed to be inspected|Failed to import transformers",
        "The model's module did not import, and the error above says why. Most often a compiled package, "
        "such as flash-attn or NumPy, does not fit this torch: install them together in a new environment.",
    ),
    (
        "must match the (?:existing )?size|shapes cannot be multiplied|is invalid for input of size",
        "Two sizes disagree. Find the settings that give those numbers: most often a sequence beyond the "
        "model's length, a changed vocabulary, or weights that are quantised or sharded otherwise than their "
        "layer expects.",
    ),
    (
        "is not set|not (?:been )?(?:specified|provided|configured)|is required"
        r"|must be (?:specified|provided)|environment variable \S+ (?:is )?not found",
        "Give the job the setting that the error says is missing.",
    ),
    (
        "Connection ?(?:Error|refused)|Max retries exceeded|gaierror|ConnectTimeout",
        "A server that the job calls does not answer. See that it is up first, and that every node resolves "
        "and reaches its address. A proxy must leave it out, in no_proxy.",
    ),
    (
        "Timeout(?:Error|Expired)|timed out",
        "If what it waited for is only slow, raise that timeout. Otherwise read that process's log.",
    ),
)
