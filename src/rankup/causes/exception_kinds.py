"""Kinds of error that distributed jobs and inference engines often meet, with their usual cures."""

# A pattern for the error's words, and the advice, which may use its groups. The first that fits counts.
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
        "failed to download or load vocab",
        "The nodes cannot fetch tiktoken's encodings. Download them first, and name their directory in "
        "TIKTOKEN_ENCODINGS_BASE.",
    ),
    (
        "should not be called on follower node",
        "Only the first node serves requests. Start vLLM with --headless on the others.",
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
        r"numpy\.\w+ size changed|multiarray failed to import|_ARRAY_API|Numpy is not available",
        "A package was built for NumPy 1. Upgrade it, or install 'numpy<2'.",
    ),
    (
        "module compiled against API version",
        "A package was built for a newer NumPy. Upgrade NumPy, or build the package again against this one.",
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
        r"operator torchvision::|torchvision' has no attribute|_OpNamespace|Tried to instantiate class"
        r"|No module named '[\w.]+\._C'",
        "A package's compiled operators did not load. Install its build for this torch and GPU, or build it "
        "again, and do not start the job inside its source tree.",
    ),
    (
        "batch related parameters|Micro batch size per gpu",
        "Make DeepSpeed's train_batch_size the micro batch times the accumulation steps times the ranks, or "
        "leave it out.",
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
        "AF_UNIX path",
        "A socket's path is too long. Point TMPDIR, and RAY_TMPDIR under Ray, at a short one.",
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
        "Unsupported gpu architecture|No supported CUDA architectures",
        "This CUDA toolkit does not know that GPU. Point CUDA_HOME at a newer one, or take the architecture "
        "out of TORCH_CUDA_ARCH_LIST.",
    ),
    (
        "ptxas.? (?:fatal|failed|error)|PTX codegen",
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
        r"version .(GLIBCXX|CXXABI)_",
        "The libstdc++ that loads is older than the package needs. Install a newer one, or put the "
        "environment's lib directory first in LD_LIBRARY_PATH.",
    ),
    (
        r"GLIBC_.*triton.cache",
        "A machine with a newer glibc compiled this. Delete Triton's cache, and keep one for each system in "
        "TRITON_CACHE_DIR.",
    ),
    (
        "version .GLIBC_",
        "The package was built for a newer glibc than this system's. Build it here, or take an older "
        "release of it or a newer image.",
    ),
    (
        r"libcuda\.so cannot found|cannot find -lcuda\b",
        "Triton cannot find the driver's library. Run ldconfig, or give TRITON_LIBCUDA_PATH a directory that "
        "has libcuda.so and libcuda.so.1.",
    ),
    (
        r"\b(lib[\w+.-]{1,60}?)\.so[.\d]*: cannot open shared|cannot find -l(\w+)",
        r"Install the system library \1\2 on every node, or into the container, and put its directory in "
        "LD_LIBRARY_PATH (conda's is $CONDA_PREFIX/lib), and for a compiler in LIBRARY_PATH.",
    ),
    (
        "undefined symbol",
        "The library that should have this function is missing, or is too old. Install it on every node.",
    ),
    (
        "static TLS block",
        "Load that library first: put it in LD_PRELOAD, or import its package before the rest.",
    ),
    (
        "MKL_THREADING_LAYER|already initialized.{0,200}OpenMP|OMP: Error #15|Multiple libcudart",
        "Two copies of one runtime have loaded. Keep only one in the environment and in LD_LIBRARY_PATH. For "
        "MKL, set MKL_THREADING_LAYER=GNU.",
    ),
    (
        r"(\S+): command not found|execve\(\): (\S+):",
        r"The nodes do not find \1\2. Install it, or activate its environment inside the job's script.",
    ),
    (
        "setaffinity",
        "The job binds itself to CPUs that its cgroup does not have. Turn its NUMA or CPU binding off, or "
        "ask for the whole node.",
    ),
    (
        r"(?:FileNotFoundError|Stale file handle|JSONDecodeError).*(?:triton|torchinductor|compile_cache)",
        "The ranks race in one cache of compiled kernels. Put TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR "
        "on each node's own disk.",
    ),
    (
        "No locks available|Stale file handle|database is locked",
        "The shared file system fails at locks, or at files that several nodes replace. Put that cache or "
        "directory on each node's own disk.",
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
        "Error in memory profiling",
        "Another process changed its use of the GPU while the engine measured it. Start them one after the "
        "other.",
    ),
    (
        "modified by an inplace operation",
        "With several forward passes before one backward, give DDP broadcast_buffers=False, or use "
        "SyncBatchNorm.",
    ),
    (
        r"re-initialize \w+ in forked",
        "Start processes with the 'spawn' method (in vLLM, VLLM_WORKER_MULTIPROC_METHOD=spawn), or touch "
        "CUDA only after the fork.",
    ),
    (
        "(?:Can't|cannot) pickle (?:local |['<])|bootstrapping phase",
        "Spawned processes import the script again and get their arguments by pickle. Define functions at "
        "its top level, and guard it with if __name__ == '__main__'.",
    ),
    (
        "unscale FP16 gradients",
        "Keep the trained parameters in fp32 under fp16 autocast, or train in bf16.",
    ),
    (
        "does not require grad and does not have",
        "With frozen inputs, checkpoint with use_reentrant=False.",
    ),
    (
        "can't start new thread|pthread_create|Thread creation failed|OMP: Error #34"
        "|BlockingIOError.*Resource temporarily",
        "The job has reached a limit on threads: ulimit -u, or the container's on processes. Raise it, or "
        "set OMP_NUM_THREADS=1 and use fewer workers.",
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
    (
        r"_distributed_c10d'|module 'torch\.distributed' has no attribute 'is_init",
        "This build of PyTorch has no torch.distributed. Install one that was built with it.",
    ),
    (
        "no_sync context manager is incompatible",
        "The trainer accumulates gradients under no_sync, which ZeRO-2 and 3 refuse. Upgrade transformers "
        "and accelerate, or go back to a DeepSpeed before 0.16.",
    ),
    (
        "used a DP world",
        "A ZeRO checkpoint resumes only on as many ranks as wrote it. Use that many, or convert it with "
        "ds_to_universal.",
    ),
    (
        "flatten tensors with uniform dtype",
        "FSDP needs one dtype in each unit. Cast the whole model, adapters included, or wrap those apart.",
    ),
    (
        "flatten tensors with uniform .requires_grad",
        "To mix frozen and trained parameters, give FSDP use_orig_params=True.",
    ),
    (
        "find the transformer layer class",
        "Name this model's own decoder layer in FSDP's transformer_layer_cls_to_wrap.",
    ),
    (
        "(?:^|: )Tensors must be (?:CUDA and dense|contiguous)",
        "Give the collective tensor.cuda().contiguous(). For DDP, move the whole model to the GPU first.",
    ),
    (
        "any parameter that requires a gradient",
        "Do not wrap a frozen model in DistributedDataParallel.",
    ),
    (
        "if CUDA is already initialized",
        "Make no call of torch.cuda before the trainer forks, and in a notebook restart the kernel.",
    ),
    (
        "fused_weight_gradient_mlp_cuda",
        "Build Apex with its CUDA extensions, or pass --no-gradient-accumulation-fusion.",
    ),
    (
        "unable to find an engine to execute",
        "cuDNN has no kernel for this. Take any other cuDNN out of LD_LIBRARY_PATH, and see that the GPU has "
        "free memory.",
    ),
    (
        "Recomputed values|different number of tensors was saved",
        "The recomputed forward pass differs from the first. Checkpoint with use_reentrant=True, as ZeRO-3 "
        "needs, or turn activation checkpointing off for that part.",
    ),
    (
        "mixed torch.Tensor and DTensor",
        "A plain tensor met a sharded one. Call the module itself, so that FSDP gathers its parameters, or "
        "convert with full_tensor() or distribute_tensor(). Create the optimizer after sharding.",
    ),
    (
        "out of meta tensor|on meta tensors",
        "The model is still on the meta device. Give it storage with to_empty() and load its weights, or "
        "build it without meta initialisation.",
    ),
    (
        r"'weight' must be 2-D|mat2 must be a matrix, got 1-D|size of tensor . \(0\)|torch\.Size\(\[0\]\)",
        "Under ZeRO-3 or FSDP a parameter is flat or empty outside its module's forward pass. Gather it, "
        "checkpoint activations with use_reentrant=False under FSDP, or use ZeRO-2.",
    ),
    (
        "No dot product attention backend",
        "Transformer Engine has no kernel for these inputs. Let it choose among all (--attention-backend "
        "auto, no NVTE_*_ATTN=0), and install a flash-attn and a cuDNN that it supports.",
    ),
    (
        "recompile_?limit|cache_size_limit",
        "Raise torch._dynamo.config.recompile_limit, or keep the shapes fixed, or compile without fullgraph.",
    ),
    (
        "daemonic processes are not allowed",
        "A daemon process started another. Make the outer one no daemon, or use threads or num_workers=0.",
    ),
    (
        "already used by a Transformers config|Descriptors cannot (?:not )?be created|'GetPrototype",
        "Two packages do not fit each other. Pin transformers or protobuf to the release that the project "
        "asks for, or upgrade the package that uses it.",
    ),
    (
        r"wandb\.errors|No API key",
        "Give every node WANDB_API_KEY and a way to the server, or set WANDB_MODE=offline.",
    ),
    (
        "CERTIFICATE_VERIFY_FAILED",
        "Give the job the site's CA certificates, in SSL_CERT_FILE and REQUESTS_CA_BUNDLE.",
    ),
    (
        "fp8e4nv not supported",
        "This GPU has no FP8 of that kind. Leave out --kv-cache-dtype or make it fp8_e5m2, and take weights "
        "in another format.",
    ),
    (
        "(?:Bfloat16|bf16).{0,40}(?:only supported|not supported)|(?:not|n't) support (?:bfloat16|bf16)",
        "This GPU or kernel has no bf16. Use fp16, as with --dtype half, or fp32.",
    ),
    (
        r"handles_\.at\(",
        "Take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF, and leave the GPU more free memory.",
    ),
    (
        "abruptly died during map",
        "A worker of datasets' map was most likely killed for host memory. Lower num_proc or the batch size.",
    ),
    (
        "PassManager::run failed",
        "Triton could not compile a kernel for this GPU. Install the Triton that came with this torch, or "
        "else a newer one.",
    ),
    (
        "Cannot find any model weights",
        "Download the weights whole, mount them on every node, and give the --load-format that they have.",
    ),
    (
        "KVTransferError|NIXL_ERR_",
        "The KV cache did not get from one server to the other. If the other's log has no error, give both "
        "RDMA adapters that reach each other (UCX_NET_DEVICES, or --disaggregation-ib-device), and no limit "
        "on locked memory.",
    ),
    (
        "Already borrowed",
        "Several threads use one fast tokenizer. Give each its own, or pass use_fast=False.",
    ),
    (
        "'ascii' codec can't",
        "The job's locale is not UTF-8, as is common under a scheduler. Set PYTHONUTF8=1.",
    ),
    (
        "load libtorchcodec",
        "Install FFmpeg's libraries on every node, and the torchcodec that was built for this torch.",
    ),
    (
        "No available kernel",
        "No fused attention kernel fits this GPU, dtype or mask. Allow the math backend in sdpa_kernel.",
    ),
    (
        "find a valid checkpoint",
        "Resume from a checkpoint that was finished, and put it where every node can read it.",
    ),
    (
        "more than 1 value per channel",
        "BatchNorm got a batch of one. Pass drop_last=True, or give each GPU a larger batch.",
    ),
)
# Many different errors have these words, so an error's own request comes before them.
BROAD_KINDS = (
    (
        "chat.template",
        "The tokenizer has no chat template that fits. Pass one, as with --chat-template, or use the model's "
        "instruction-tuned release.",
    ),
    (
        "divisible by (?:the )?(?:tensor.parallel|tp)|not divisible by|be (?:evenly )?divisible by"
        "|not aligned with the quantized"
        r"|assert .*% ?\S*(?:tp|ep|parallel|world)\S* == 0",
        "Choose a tensor-parallel size, and other parallel sizes, that divide what is split: the attention "
        "heads, the experts, the layers and the batch.",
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
        r"tensors to be on the same device|device_map=.?auto",
        "Put each rank's model and batches on cuda:LOCAL_RANK alone. device_map='auto' spreads a model over"
        " all GPUs, and does not go with data parallelism.",
    ),
    (
        "(?:(?:longer|larger|greater) than(?! or equal)|exceed(?:s|ed)).{0,30}max.{0,16}len"
        "|longer than.{0,30}max|maximum context length",
        "Raise the limit on the length that the error names, or truncate or drop the longer inputs.",
    ),
    (
        "same dtype|expected scalar type|and (?:weight|bias) type",
        "Cast the model and its inputs to one dtype, or run them under autocast.",
    ),
    (
        r"omegaconf\.errors|hydra\.errors|unrecognized arguments|invalid choice",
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
        r"No module named '?([\w.]+)",
        r"Install the package of \1 on every node, in the environment whose Python the launcher starts. If "
        "it is the project's own, put its directory in PYTHONPATH.",
    ),
    (
        r"(?:not|n't) (?:be |been )?installed|PackageNotFoundError",
        "Install the package that the error names, on every node.",
    ),
    (
        r"(?:cannot import name '\w+' from '|module '(?=[\w.]+' has no attribute))(\w+)",
        r"The code was written for another release of \1. Install the versions that the project asks for, "
        "or upgrade the package that uses it.",
    ),
    (
        r"cannot import name|unexpected keyword argument|required positional argument|takes \d+ positional"
        "|multiple values for",
        "The caller was written for another release of what it calls. Install the versions that the project "
        "asks for, or update the caller.",
    ),
    (
        "failed to be inspected|Failed to import transformers",
        "The model's module did not import, and the error above says why. Most often a compiled package, "
        "such as flash-attn or NumPy, does not fit this torch: install them together in a new environment.",
    ),
    (
        r"(?:must|should) be (?:[<>]=?|(?:less|greater|smaller|larger) than)(?: or equal to)? `?(\w+_\w+)",
        r"Two settings do not fit each other. Change \1, or the other that the error names.",
    ),
    (
        "is not set|not (?:been )?(?:specified|provided|configured)|is required"
        "|must be (?:specified|provided)",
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
