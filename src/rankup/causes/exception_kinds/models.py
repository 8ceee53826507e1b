"""Errors about a model's files, its weights and its data."""

KINDS = (
    (
        "trust_remote_code=True|pass .?--trust-remote-code",
        "If you trust the model's own code, allow it: trust_remote_code=True, or --trust-remote-code.",
    ),
    (
        "does not recognize this architecture|architectures .* are not supported|untagged enum"
        "|Unrecognized configuration class|`rope_scaling` must be a dictionary with"
        r"|model type '?[\w-]+'? (?:is )?not (?:supported|recogni[sz]ed)(?! for)|is not a registered model"
        r"|Error: Architecture \w+ not supported|GGUF model with architecture"
        "|has no (?:vLLM|SGLang) implementation",
        "The model is newer than the library. Upgrade transformers, and the engine if there is one.",
    ),
    (
        "Tokenizer class .*(?:does not exist|is not currently imported)",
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
        "LocalEntryNotFound.*(?:disabled|offline)|OfflineModeIsEnabled",
        "The file is not in the cache, and the job may not download. Download it first, into the HF_HOME "
        "that every node sees, or unset HF_HUB_OFFLINE.",
    ),
    (
        r"huggingface\.co.*(?:timed out|Max retries)|connect to '?https://huggingface|429 Client Error",
        "Download the model and the data before the job, and run it with HF_HUB_OFFLINE=1. Or give the nodes "
        "a proxy, or a mirror in HF_ENDPOINT.",
    ),
    (
        "CAS (?:service|client) error|Xet storage|'hf_transfer'",
        "Download without the accelerated clients: HF_HUB_DISABLE_XET=1 and HF_HUB_ENABLE_HF_TRANSFER=0.",
    ),
    (
        "does not appear to have a file named|no file named"
        "|Can't load (?:tokenizer|the configuration|image processor)|Unable to load vocabulary"
        "|Can't find 'adapter_config|Unrecognized model in",
        "The model's directory lacks a file, or the ranks race to download it. Name the directory that has "
        "its configuration, and download the model whole, once on each node, before the job.",
    ),
    (
        "invalid load key|Unsupported operand 118",
        "The file of weights is cut short, or is only a pointer of Git LFS. Download it again.",
    ),
    (
        "pickle data was truncated|EOFError: Ran out of input|image file is truncated",
        "What it read is cut short. If that is a cache, build it again on one rank while the others wait at "
        "a barrier. If it came from another process, that one's own error says why.",
    ),
    (
        r"Feature type '\w+' not found",
        "A newer datasets wrote this data or its cache. Give every process that release, or clear the cache.",
    ),
    (
        r"Invalid pattern: '\*\*'|cached in a LocalFileSystem",
        "This datasets is too old for the installed fsspec. Upgrade datasets.",
    ),
    (
        "Dataset scripts are no longer supported",
        "From 4.0, datasets runs no loading scripts. Take the data as Parquet, or install 'datasets<4'.",
    ),
    (
        "num_samples=0|data ?loader is empty|Batch does not contain any data",
        "The data is empty, or ran out. Check its path and its filters, and give every rank at least one "
        "batch. An iterable dataset must repeat, or last for all the steps.",
    ),
    (
        "is out of vocabulary|piece id is out of range",
        "The tokenizer and the model have different vocabularies. Take both from one checkpoint, and resize "
        "the embeddings if tokens were added.",
    ),
    (
        "Target modules .{0,200}not found",
        "Name this model's own layers in LoRA's target_modules, or pass 'all-linear'.",
    ),
    (
        "Image features and image tokens do not match",
        "Truncation has cut an image's tokens. Raise the limit on a prompt's length, or use smaller images.",
    ),
    (
        r'key\(s\) in state_dict: "module\.',
        "DDP puts module. before the names of parameters, and only the model or the checkpoint has it. Save "
        "and load model.module's state_dict.",
    ),
    (
        r"(?:KeyError|state_dict): ['\"]_orig_mod\.",
        "torch.compile puts _orig_mod. before the names of parameters. Compile with model.compile(), or "
        "take the names and the state_dict from model._orig_mod.",
    ),
    (
        "Some tensors share memory",
        "safetensors stores no tied weights. Save with safetensors' save_model, or turn safe serialization "
        "off.",
    ),
    (
        "Missing key in checkpoint state_dict|parameter group that doesn't match"
        "|different number of parameter groups",
        "The checkpoint is of another model or optimizer. Resume with the settings and the frozen layers "
        "that wrote it, or load only its weights.",
    ),
    (
        "Weights only load failed",
        "From 2.6, torch.load takes only tensors. If you trust the file, pass weights_only=False.",
    ),
    (
        r"(?:loading|key\(s\) in) state_dict|size mismatch for \w+\.|load weights? (?:of|\()"
        r"|weights were not initialized|Tensor '?\S+' has wrong shape|no module or parameter named"
        r"|KeyError: '?[\w.]*(?:layers\.\d|weight)|Unable to find matching target for",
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
        "Several threads use one fast tokenizer. Give each its own, or guard it with a lock.",
    ),
    (
        "probability tensor contains",
        "The model's output is NaN. Use bf16 in place of fp16, or other kernels for quantised weights. If it "
        "happens only across GPUs, copies between them may be corrupt: rankup check tests that.",
    ),
    (
        "stack expects each tensor|each element in list of batch",
        "The samples differ in size. Pad or resize them, in the dataset or in a collate_fn.",
    ),
)
