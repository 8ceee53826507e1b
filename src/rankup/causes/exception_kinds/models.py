"""Errors about a model's files, its weights and its data."""

KINDS = (
    (
        "trust_remote_code=True|pass .?--trust-remote-code",
        "If you trust the model's own code, allow it: trust_remote_code=True, or --trust-remote-code.",
    ),
    (
        "does not recognize this architecture|architectures .* are not supported|untagged enum"
        "|Unrecognized configuration class|`rope_scaling` must be a dictionary with",
        "The model is newer than the library. Upgrade transformers, and the engine if there is one.",
    ),
    (
        "Tokenizer class .* does not exist",
        "If the model brings its own tokenizer and you trust it, pass trust_remote_code=True. Otherwise "
        "upgrade transformers.",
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
        "invalid load key",
        "The file of weights is cut short, or is only a pointer of Git LFS. Download it again.",
    ),
    (
        r"Feature type '\w+' not found",
        "A newer datasets wrote this data or its cache. Give every process that release, or clear the cache.",
    ),
    (
        "Image features and image tokens do not match",
        "Truncation has cut an image's tokens. Raise the limit on a prompt's length, or use smaller images.",
    ),
    (
        r'key\(s\) in state_dict: "module\.',
        "The checkpoint's keys have DDP's prefix. Save and load model.module's state_dict.",
    ),
    (
        r"(?:KeyError|state_dict): ['\"]_orig_mod\.",
        "torch.compile puts _orig_mod. before the names of parameters. Compile with model.compile(), or "
        "take the names and the state_dict from model._orig_mod.",
    ),
    (
        "Weights only load failed",
        "From 2.6, torch.load takes only tensors. If you trust the file, pass weights_only=False.",
    ),
    (
        r"(?:loading|key\(s\) in) state_dict|size mismatch for \w+\.|load weights? (?:of|\()"
        r"|weights were not initialized|Tensor '?\S+' has wrong shape"
        r"|no module or parameter named|KeyError: '[\w.]*(?:layers\.\d|weight)",
        "The weights do not fit the model that was built for them. Make its configuration, with its "
        "quantization_config, agree with theirs, or use a release that knows their format.",
    ),
    (
        "Cannot find any model weights",
        "Download the weights whole, mount them on every node, and give the --load-format that they have.",
    ),
    (
        "find a valid checkpoint",
        "Resume from a checkpoint that was finished, and put it where every node can read it.",
    ),
    (
        "abruptly died during map",
        "A worker of datasets' map was most likely killed for host memory. Lower num_proc or the batch size.",
    ),
    (
        "Already borrowed",
        "Several threads use one fast tokenizer. Give each its own, or pass use_fast=False.",
    ),
    (
        "probability tensor contains|NaN in the logits",
        "The model's output is NaN. Use bf16 in place of fp16. If it happens only across GPUs, copies "
        "between them may be corrupt: rankup check tests that.",
    ),
    (
        "stack expects each tensor|each element in list of batch",
        "The samples differ in size. Pad or resize them, in the dataset or in a collate_fn.",
    ),
)
