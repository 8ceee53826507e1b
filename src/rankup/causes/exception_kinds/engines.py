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
        "fp8e4nv not supported",
        "This GPU has no FP8 of that kind. Leave out --kv-cache-dtype or make it fp8_e5m2, and take weights "
        "in another format.",
    ),
    (
        "KVTransferError|NIXL_ERR_",
        "The KV cache did not get from one server to the other. If the other's log has no error, give both "
        "RDMA adapters that reach each other (UCX_NET_DEVICES, or --disaggregation-ib-device), and no limit "
        "on locked memory.",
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
)
