"""Errors of inference engines and of Ray."""

KINDS = (
    (
        "failed to download or load vocab",
        "The nodes cannot fetch tiktoken's encodings. Download them first, and name their directory in "
        "TIKTOKEN_ENCODINGS_BASE.",
    ),
    (
        "should not be called on follower node",
        "Only the first node serves requests. Start vLLM with --headless on the others.",
    ),
    (
        "Error in memory profiling",
        "Another process changed its use of the GPU while the engine measured it. Start them one after the "
        "other.",
    ),
    (
        "fp8e4nv (?:data type is )?not supported",
        "This GPU has no FP8 of that kind. Leave out --kv-cache-dtype, and take weights in another format.",
    ),
    (
        "KVTransferError|NIXL_ERR_",
        "The KV cache did not get from one server to the other. If the other's log has no error, give both "
        "RDMA adapters that reach each other (UCX_NET_DEVICES, or --disaggregation-ib-device), and no limit "
        "on locked memory.",
    ),
    (
        "greater than the derived max_model_len",
        "Lower --max-model-len to the model's own limit, which the error gives. For longer inputs, take a "
        "model that was made for them, or set its RoPE scaling in config.json.",
    ),
    (
        r"At most \d+ \w+\(s\) may be provided",
        "Raise --limit-mm-per-prompt for that kind of input.",
    ),
    (
        "specified in the model config .{0,60}does not match the quantization",
        "Leave out --quantization: the engine reads the method from the model's config.json.",
    ),
    (
        "Buffer overflow when allocating memory for",
        "FlashInfer's workspace is too small for this batch. Raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE or "
        "SGLANG_FLASHINFER_WORKSPACE_SIZE, or prefill fewer tokens at once.",
    ),
    (
        "<= num_max_dispatch_tokens_per_rank",
        "The batch is too large for DeepEP's low-latency buffers. Decode fewer tokens at once, or raise that "
        "limit (in SGLang, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK).",
    ),
    (
        "RaySystemError.*deserialize object on a CUDA",
        "A task or an actor returned a GPU's tensor to a process that has no GPU. Change it to return the "
        "tensor's .cpu() or .item().",
    ),
    (
        "timed out during startup|Unable to register worker with raylet|Failed to register worker",
        "Ray's own processes did not start; raylet.out in its session directory says why. Give ray.init the "
        "num_cpus that the job really has, raise ulimit -n and -u, and end older clusters with ray stop.",
    ),
    (
        "(?:instead of|n't set|unset|devices than) ROCR_VISIBLE_DEVICES",
        "Unset ROCR_VISIBLE_DEVICES, which Slurm sets too, and choose GPUs with HIP_VISIBLE_DEVICES or "
        "CUDA_VISIBLE_DEVICES alone.",
    ),
    (
        "Unable to set up cluster storage",
        "Give RunConfig a storage_path that every node can read and write: a shared mount, or a bucket.",
    ),
    (
        "ObjectStoreFull",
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
        "RuntimeEnvSetupError",
        "A node could not build the job's runtime_env, and runtime_env_setup-*.log in Ray's session "
        "directory says why. Install those packages into the image instead, or give every node a way to the "
        "index.",
    ),
    (
        "FUNCTION_SIZE_ERROR_THRESHOLD",
        "The task or actor captures a large object. Pass that as an argument, through ray.put, or load it "
        "inside.",
    ),
    (
        "Could not serialize the",
        "Ray pickles what a task or an actor is given or captures. Create locks, connections and models "
        "inside it; ray.util.inspect_serializability finds the one at fault.",
    ),
    (
        "ObjectLostError|ObjectReconstructionFailed",
        "The node that held the object is gone, most often preempted or out of memory. Give it more memory, "
        "or keep that work on nodes that stay.",
    ),
    (
        "Failed to look up actor",
        "Create the named actor before it is looked up, in the same namespace, and keep a handle to it or "
        "make it detached.",
    ),
    (
        "No available agent to submit job",
        "The dashboard's agent is not up. Wait for it, give it a free --dashboard-agent-listen-port, and put "
        "the nodes' addresses in no_proxy.",
    ),
)
